// Instructions that only compute capability 9.0 has. A kernel gets them with `uses=[HOPPER]`.

// ---- Warpgroups and clusters

constexpr int WARPGROUP_SIZE = 4 * WARP_SIZE;

// The shuffle changes nothing, but shows the compiler that a whole warp takes the same branch on the result.
__device__ inline int warpgroup_id() {
    return __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP_SIZE, 0);
}

// True in one lane of the warp. Unlike `lane_id() == 0`, the compiler knows that it is only one.
__device__ inline bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// A warpgroup shrinks or grows to this many registers per thread. Growing waits until another has shrunk.
template <int REGISTERS>
__device__ inline void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ inline void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Barriers 1 to 15, for part of a block. One opens when `threads` have arrived; only `sync` waits for that.
__device__ inline void named_barrier_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline void named_barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The blocks of a cluster run at the same time on neighbouring SMs, and can reach each other's shared memory.
__device__ inline int cluster_rank() {
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

// Waits for all threads of the cluster. Of their earlier writes, only those of Mbarrier::init are sure to be visible
// after it: ordering all of memory would make it several times slower.
__device__ inline void cluster_sync() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
                 :
                 :
                 : "memory");
}

// ---- mbarrier: a barrier in shared memory, on which arriving and waiting are separate acts
//
// It goes through phases 0, 1, 2, ... A phase ends when all its arrivals, and all the bytes it was told to expect,
// have come. Only the phase's parity is kept, so a waiter must never fall two phases behind.
//
//   phase        0          1          2
//   wait(0)    blocks     passes     blocks
//   wait(1)    passes     blocks     passes       on a new barrier, wait(1) passes: "the slot starts out free"

struct Mbarrier {
    u64 state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
    // Arrives on the barrier at the same address in another block of the cluster.
    __device__ void arrive_in_block(int rank) {
        asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                     " mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                     :
                     : "r"(shared_address(this)), "r"(rank)
                     : "memory");
    }
    // Arrives, and keeps the phase open until tma_load has delivered this many bytes.
    __device__ void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :
                     : "r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
    // Waits until the phase with this parity has ended.
    __device__ void wait(int parity) {
        asm volatile("{ .reg .pred ended; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
                     " @!ended bra AGAIN; }"
                     :
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
    }
    // As `wait`, but it gives up after a short while, and returns whether the phase has ended.
    __device__ bool has_ended(int parity) {
        u32 ended;
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(ended)
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
        return ended;
    }
};

// Stores 16 bytes at the address `to` in block `rank` of the cluster, and counts them on that block's `done`, which
// must be told to expect them. The sender waits for nothing.
__device__ inline void send_to_block(int rank, float4* to, float4 value, Mbarrier& done) {
    asm volatile("{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;"
                 " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [done]; }"
                 :
                 : "r"(shared_address(to)), "r"(shared_address(&done)), "r"(rank), "f"(value.x), "f"(value.y),
                   "f"(value.z), "f"(value.w)
                 : "memory");
}

// TMA and wgmma reach shared memory by a path of their own. A thread whose ordinary writes they will read (an
// Mbarrier's init too) calls this after writing, before the barrier that hands the data over.
__device__ inline void fence_for_async_units() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- TMA: one thread asks for a whole box of a tensor, and a copy engine moves it
//
// The tensor's sizes and strides and the box's shape are in a TensorMap, made by tensor_map.py and
// passed as a `const __grid_constant__ TensorMap`. Coordinates count elements, INNERMOST FIRST. Outside the
// tensor, loads give zeros (and count as bytes delivered) and stores are dropped. A box's rows are 128 bytes, and
// lie in shared memory swizzled: the 16-byte chunk c of row r is at place c ^ (r % 8), where r counts from a
// 1024-byte boundary.

struct alignas(64) TensorMap {
    u64 opaque[16];
};

__device__ inline void tma_prefetch_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void tma_load(void* to, const TensorMap& map, Mbarrier& done, int x, int y) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4}], [%2];"
                 :
                 : "r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y)
                 : "memory");
}

__device__ inline void tma_load(void* to, const TensorMap& map, Mbarrier& done, int x, int y, int z, int w) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5, %6}], [%2];"
                 :
                 : "r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

// Starts to bring a box into L2. That is safe even while another kernel is writing it: all writes go through L2.
__device__ inline void tma_prefetch(const TensorMap& map, int x, int y) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x), "r"(y));
}

// A plain run of bytes needs no TensorMap. Both addresses and the count are multiples of 16. It is meant for data
// that is read once, and tells L2 to drop it first.
__device__ inline void tma_stream(void* to, const void* from, int bytes, Mbarrier& done) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                 " cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], policy; }"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done))
                 : "memory");
}

// The same for a box of a tensor.
__device__ inline void tma_stream(void* to, const TensorMap& map, Mbarrier& done, int x, int y, int z, int w) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                 " cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%3, %4, %5, %6}], [%2], policy; }"
                 :
                 : "r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

// One read of global memory, delivered to `to` and counted on `done` in each of the cluster's first `blocks`.
__device__ inline void tma_multicast(void* to, const TensorMap& map, Mbarrier& done, int x, int y, int blocks) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%3, %4}], [%2], %5;"
                 :
                 : "r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y),
                   "h"(u16((1 << blocks) - 1))
                 : "memory");
}

__device__ inline void tma_store(const TensorMap& map, const void* from, int x, int y) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                 :
                 : "l"(&map), "r"(shared_address(from)), "r"(x), "r"(y)
                 : "memory");
}

__device__ inline void tma_store(const TensorMap& map, const void* from, int x, int y, int z, int w) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
                 :
                 : "l"(&map), "r"(shared_address(from)), "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

// Stores are grouped as cp.async's copies are. After the wait, all but this thread's IN_FLIGHT newest groups have
// been read out of shared memory, which may then be reused, or given up by leaving the kernel.
__device__ inline void tma_store_commit() {
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

template <int IN_FLIGHT>
__device__ inline void tma_store_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(IN_FLIGHT) : "memory");
}

// The products of two pairs of bfloat16, each rounded once.
__device__ inline u32 multiply_bfloat16_pairs(u32 a, u32 b) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// The reverse of ldmatrix: r[i] is block i, and lanes 8i to 8i + 7 pass the addresses of its rows.
__device__ inline void stmatrix(void* row, const u32 (&r)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(shared_address(row)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
}

// The same, but each block is transposed on its way: the addresses are those of its columns.
__device__ inline void stmatrix_transposed(void* row, const u32 (&r)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(shared_address(row)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
}

// ---- wgmma: a warpgroup starts D[64 x N] += A[64 x k] B[k x N], and carries on while it runs
//
// k is 32 bytes: 16 values of 16 bits, or 32 of 8 bits. B is read from shared memory; A from there, or from
// registers. Warp w of the four holds rows 16w to 16w + 15 of A and D, laid out as in mma (tensor_core.cuh):
//
//                columns 0-7     columns 8-15
//   rows 0-7    [ d[0] d[1] ]   [ d[4] d[5] ]   ...   N / 2 values per thread
//   rows 8-15   [ d[2] d[3] ]   [ d[6] d[7] ]
//
//   wgmma_fence();              registers written so far may be read by the wgmmas that follow
//   wgmma<T>(...); ...          start products
//   wgmma_commit();             close them into a group
//   wgmma_wait<N>();            wait until at most the N newest groups are running
//   wgmma_settle(d);            only now may d be touched, or their shared memory overwritten

// Describes an operand in shared memory that lies in rows of 128 bytes, swizzled as TMA leaves it.
//
//   bits    0-13           16-29                 32-45                       62-63
//           address / 16   panel_bytes / 16      8 rows of 128 bytes / 16    1: 128-byte swizzle
//
// Rows along k: `start` is the first row, plus 32 bytes for each step along k. Rows along n (B_ALONG_N, 16 bits
// only): a step along k is 16 rows, and the next 64 columns lie `panel_bytes` further on.
__device__ inline u64 wgmma_descriptor(const void* start, u32 panel_bytes = 16) {
    constexpr u64 EIGHT_ROWS = 1024;
    constexpr u64 SWIZZLE_128 = 1;
    u32 low = (shared_address(start) & 0x3ffff) / 16 | panel_bytes / 16 << 16;
    return low | EIGHT_ROWS / 16 << 32 | SWIZZLE_128 << 62;
}

// The descriptor of the operand that starts `bytes` further on.
__device__ inline u64 wgmma_advance(u64 descriptor, u32 bytes) {
    return descriptor & 0xffffffff00000000 | u32(descriptor) + bytes / 16;
}

// `a` is a descriptor, or this lane's four registers. Unless `accumulate`, the product replaces d. Each width and
// type is an instruction with its own list of registers: hopper.py writes those out as `wgmma_form`.
template <class E, bool B_ALONG_N = false, class Sum, int HALF_N, class A>
__device__ inline void wgmma(Sum (&d)[HALF_N], const A& a, u64 b, bool accumulate = true) {
    wgmma_form<B_ALONG_N>(E(), d, a, b, accumulate);
}

// D[64 x 64] += A B, where A lies transposed: its 64 rows run along each line of 128 bytes, and a step is 16 lines.
#define EIGHT_SUMS(i) \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
        "+f"(d[i + 7])
#define WGMMA_A_ALONG_M(types) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." types \
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20," \
                 " %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, %32, %33, 1, 1, 1, 1, 0;" \
                 : EIGHT_SUMS(0), EIGHT_SUMS(8), EIGHT_SUMS(16), EIGHT_SUMS(24) \
                 : "l"(a), "l"(b))

__device__ inline void wgmma_a_along_m(half, float (&d)[32], u64 a, u64 b) {
    WGMMA_A_ALONG_M("f16.f16");
}

__device__ inline void wgmma_a_along_m(bfloat16, float (&d)[32], u64 a, u64 b) {
    WGMMA_A_ALONG_M("bf16.bf16");
}
#undef WGMMA_A_ALONG_M
#undef EIGHT_SUMS

__device__ inline void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int RUNNING>
__device__ inline void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}

// This emits no instruction. The compiler takes a wgmma to be over once it starts, and this keeps it from moving work
// on these registers across the wait before it, or the fence after it.
template <int COUNT>
__device__ inline void wgmma_settle(float (&registers)[COUNT]) {
#pragma unroll
    for (float& value : registers) {
        asm volatile("" : "+f"(value)::"memory");
    }
}

template <class Int, int COUNT>
__device__ inline void wgmma_settle(Int (&registers)[COUNT]) {
#pragma unroll
    for (Int& value : registers) {
        asm volatile("" : "+r"(value)::"memory");
    }
}
