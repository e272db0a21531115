// cp.async: a copy from global to shared memory that bypasses the registers and does not stall the thread.
//
//   cp_async(...); cp_async(...);   start copies
//   cp_async_commit();              close them into a group
//   cp_async_wait<N>();             wait until at most the N newest groups of THIS THREAD are in flight
//   __syncthreads();                only now may other threads read the data
//
// sm_75 has no such instruction: there the copy is an ordinary load and store, and the waits do nothing.

__device__ inline u32 shared_address(const void* pointer) {
    return u32(__cvta_generic_to_shared(pointer));
}

// Copies 16 bytes, both addresses multiples of 16. If not `valid`, writes zeros and reads nothing.
__device__ inline void cp_async(void* to_shared, const void* from_global, bool valid = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to_shared)), "l"(from_global), "r"(valid ? 16 : 0)
                 : "memory");
#else
    uint4 bits = make_uint4(0, 0, 0, 0);
    if (valid) {
        bits = *static_cast<const uint4*>(from_global);
    }
    *static_cast<uint4*>(to_shared) = bits;
#endif
}

// The same for 4 bytes, both addresses multiples of 4.
__device__ inline void cp_async_word(void* to_shared, const void* from_global, bool valid = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 :
                 : "r"(shared_address(to_shared)), "l"(from_global), "r"(valid ? 4 : 0)
                 : "memory");
#else
    *static_cast<u32*>(to_shared) = valid ? *static_cast<const u32*>(from_global) : 0;
#endif
}

__device__ inline void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int IN_FLIGHT>
__device__ inline void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(IN_FLIGHT) : "memory");
#endif
}
