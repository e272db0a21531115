// In the style of NVIDIA's samples and blog posts.
#ifndef SAMPLES_CU
#define SAMPLES_CU
#include <assert.h>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cub/cub.cuh>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/pipeline>
#include <cuda_pipeline.h>
#include <helper_cuda.h>
#include <mma.h>
#include <thrust/device_vector.h>

namespace cg = cooperative_groups;
using namespace nvcuda;

const int TILE_DIM = 32, BLOCK_ROWS = 8;

template <class T> struct SharedMemory {
    __device__ inline operator T*() {
        extern __shared__ int raw[];
        return (T*)raw;
    }
};
template <> struct SharedMemory<double> {
    __device__ inline operator double*() {
        extern __shared__ double raw_doubles[];
        return raw_doubles;
    }
};

template <class T, unsigned int blockSize, bool nIsPow2>
__global__ void reduce(const T* __restrict__ in, T* __restrict__ out, unsigned int n) {
    cg::thread_block cta = cg::this_thread_block();
    T* sdata = SharedMemory<T>();
    T sum = 0;
    for (unsigned i = blockIdx.x * blockSize + threadIdx.x; i < n; i += blockSize * gridDim.x) sum += in[i];
    sdata[threadIdx.x] = sum;
    cg::sync(cta);
    cg::thread_block_tile<32> tile = cg::tiled_partition<32>(cta);
    if (cta.thread_rank() < 32) {
        if (blockSize >= 64) sum += sdata[threadIdx.x + 32];
        for (int offset = tile.size() / 2; offset > 0; offset /= 2) sum += tile.shfl_down(sum, offset);
    }
    if (cta.thread_rank() == 0) out[blockIdx.x] = sum;
}
template __global__ void reduce<int, 64, true>(const int*, int*, unsigned int);

__global__ void transpose(float* odata, const float* idata) {
    __shared__ float tile[TILE_DIM][TILE_DIM + 1];
    int x = blockIdx.x * TILE_DIM + threadIdx.x, y = blockIdx.y * TILE_DIM + threadIdx.y;
    int width = gridDim.x * TILE_DIM;
    for (int j = 0; j < TILE_DIM; j += BLOCK_ROWS) tile[threadIdx.y + j][threadIdx.x] = idata[(y + j) * width + x];
    __syncthreads();
    x = blockIdx.y * TILE_DIM + threadIdx.x;
    y = blockIdx.x * TILE_DIM + threadIdx.y;
    for (int j = 0; j < TILE_DIM; j += BLOCK_ROWS) odata[(y + j) * width + x] = tile[threadIdx.x][threadIdx.y + j];
}

// One atomic for each group of lanes that have something to keep.
__global__ void keepPositive(int* kept, int* count, const int* in) {
    int value = in[blockIdx.x * blockDim.x + threadIdx.x];
    if (value > 0) {
        auto active = cg::coalesced_threads();
        int first;
        if (active.thread_rank() == 0) first = atomicAdd(count, active.size());
        kept[active.shfl(first, 0) + active.thread_rank()] = value;
    }
}

__global__ void rotateThroughGrid(int* x, int* y) {
    cg::grid_group grid = cg::this_grid();
    x[grid.thread_rank()] = grid.thread_rank();
    grid.sync();
    y[grid.thread_rank()] = x[(grid.thread_rank() + 40) % grid.size()];
}

__global__ void tiles(const int* x, int* out) {
    auto block = cg::this_thread_block();
    auto eight = cg::tiled_partition<8>(block);
    auto warp = cg::tiled_partition<32>(block);
    int value = x[threadIdx.x];
    out[threadIdx.x] = cg::reduce(eight, value, cg::plus<int>());
    out[64 + threadIdx.x] = cg::inclusive_scan(warp, value);
    out[128 + threadIdx.x] = cg::reduce(cg::binary_partition(warp, value & 1), value, cg::greater<int>());
    auto pair = cg::tiled_partition<64>(block);
    __shared__ int passed[64];
    passed[threadIdx.x] = value;
    pair.sync();
    out[192 + threadIdx.x] = cg::reduce(pair, passed[threadIdx.x ^ 32], cg::plus<int>());
}

template <int THREADS, int ITEMS>
__global__ void withCub(const int* in, int* sorted, int* sums, int* largest) {
    typedef cub::BlockLoad<int, THREADS, ITEMS, cub::BLOCK_LOAD_TRANSPOSE> Load;
    typedef cub::BlockRadixSort<int, THREADS, ITEMS> Sort;
    using Scan = cub::BlockScan<int, THREADS>;
    using Reduce = cub::BlockReduce<int, THREADS>;
    __shared__ union {
        typename Load::TempStorage load;
        typename Sort::TempStorage sort;
        typename Scan::TempStorage scan;
        typename Reduce::TempStorage reduce;
    } storage;
    int items[ITEMS], before[ITEMS];
    Load(storage.load).Load(in, items);
    __syncthreads();
    Scan(storage.scan).ExclusiveSum(items, before);
    cub::StoreDirectBlocked(threadIdx.x, sums, before);
    __syncthreads();
    int most = Reduce(storage.reduce).Reduce(items, cub::Max());
    if (threadIdx.x == 0) *largest = most;
    __syncthreads();
    Sort(storage.sort).Sort(items);
    cub::StoreDirectBlocked(threadIdx.x, sorted, items);
}

// C = alpha A B + beta C, all in column-major order. A warp makes one tile.
__global__ void wmmaGemm(half* a, half* b, float* c, int M, int N, int K, float alpha, float beta) {
    int row = (blockIdx.x * blockDim.x + threadIdx.x) / warpSize * 16, col = (blockIdx.y * blockDim.y + threadIdx.y) * 16;
    wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::col_major> a_frag;
    wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::col_major> b_frag;
    wmma::fragment<wmma::accumulator, 16, 16, 16, float> sum, old;
    wmma::fill_fragment(sum, 0.0f);
    if (row >= M || col >= N) return;
    for (int k = 0; k < K; k += 16) {
        wmma::load_matrix_sync(a_frag, a + row + k * M, M);
        wmma::load_matrix_sync(b_frag, b + k + col * K, K);
        wmma::mma_sync(sum, a_frag, b_frag, sum);
    }
    wmma::load_matrix_sync(old, c + row + col * M, M, wmma::mem_col_major);
    for (int i = 0; i < old.num_elements; i++) old.x[i] = alpha * sum.x[i] + beta * old.x[i];
    wmma::store_matrix_sync(c + row + col * M, old, M, wmma::mem_col_major);
}

__global__ void tf32Tile(const float* a, const float* b, float* c) {
    __shared__ __align__(32) float staged[16][8];
    for (int i = threadIdx.x; i < 128; i += 32) staged[i / 8][i % 8] = a[i];
    wmma::fragment<wmma::matrix_a, 16, 16, 8, wmma::precision::tf32, wmma::row_major> x;
    wmma::fragment<wmma::matrix_b, 16, 16, 8, wmma::precision::tf32, wmma::row_major> y;
    wmma::fragment<wmma::accumulator, 16, 16, 8, float> z;
    wmma::fill_fragment(z, 0);
    __syncthreads();
    wmma::load_matrix_sync(x, &staged[0][0], 8);
    wmma::load_matrix_sync(y, b, 16);
    for (int i = 0; i < x.num_elements; i++) x.x[i] = wmma::__float_to_tf32(x.x[i]);
    for (int i = 0; i < y.num_elements; i++) y.x[i] = wmma::__float_to_tf32(y.x[i]);
    wmma::mma_sync(z, x, y, z);
    wmma::store_matrix_sync(c, z, 16, wmma::mem_row_major);
}

// Four ways to copy asynchronously. Each reverses 64 floats.
__global__ void copyWithPrimitives(const float* x, float* y) {
    __shared__ float s[64];
    __pipeline_memcpy_async(&s[threadIdx.x], &x[threadIdx.x], sizeof(float));
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    y[threadIdx.x] = s[63 - threadIdx.x];
}

__global__ void copyWithGroup(const float* x, float* y) {
    __shared__ float s[64];
    auto block = cg::this_thread_block();
    cg::memcpy_async(block, s, x, sizeof(s));
    cg::wait(block);
    y[threadIdx.x] = s[63 - threadIdx.x];
}

__global__ void copyWithBarrier(const float* x, float* y) {
    __shared__ float s[64];
    __shared__ cuda::barrier<cuda::thread_scope::thread_scope_block> ready;
    if (threadIdx.x == 0) init(&ready, blockDim.x);
    __syncthreads();
    cuda::memcpy_async(&s[threadIdx.x], &x[threadIdx.x], cuda::aligned_size_t<4>(sizeof(float)), ready);
    ready.arrive_and_wait();
    y[threadIdx.x] = s[63 - threadIdx.x];
}

__global__ void copyWithPipeline(const float* x, float* y) {
    __shared__ float s[64];
    __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
    auto block = cg::this_thread_block();
    auto pipe = cuda::make_pipeline(block, &state);
    pipe.producer_acquire();
    cuda::memcpy_async(block, s, x, sizeof(s), pipe);
    pipe.producer_commit();
    pipe.consumer_wait();
    y[threadIdx.x] = s[63 - threadIdx.x];
    pipe.consumer_release();
}

__global__ void copyWithAssembly(const float* x, float* y) {
    __shared__ float s[64];
    __shared__ uint64_t landed;
    unsigned barrier = __cvta_generic_to_shared(&landed), mine = __cvta_generic_to_shared(s + threadIdx.x);
    if (threadIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], 64;" ::"r"(barrier) : "memory");
    __syncthreads();
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(mine), "l"(x + threadIdx.x) : "memory");
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
    asm volatile("{ .reg .pred over; again: mbarrier.test_wait.parity.shared.b64 over, [%0], 0; @!over bra again; }"
                 ::"r"(barrier) : "memory");
    y[threadIdx.x] = s[63 - threadIdx.x];
}

__global__ void countWithAtomicRef(int* count) {
    cuda::atomic_ref<int, cuda::thread_scope_device> counter(*count);
    counter.fetch_add(1, cuda::memory_order_relaxed);
    counter += 2;
}

struct Descending {
    __device__ bool operator()(int a, int b) const { return a > b; }
};

__global__ void mergeWithCub(int (*keys)[2]) {
    using Sort = cub::BlockMergeSort<int, 64, 2>;
    __shared__ Sort::TempStorage storage;
    Sort(storage).Sort(keys[threadIdx.x], Descending());
}

// Each block of a cluster holds a quarter of the bins.
__global__ void __cluster_dims__(4, 1, 1) countInCluster(const int* values, int n, int* counts, int* owners) {
    __shared__ int mine[32];
    cg::cluster_group cluster = cg::this_cluster();
    cg::grid_group grid = cg::this_grid();
    mine[threadIdx.x] = 0;
    cluster.sync();
    for (int i = grid.thread_rank(); i < n; i += grid.num_threads()) {
        int* theirs = cluster.map_shared_rank(mine, values[i] / 32);
        atomicAdd(theirs + values[i] % 32, 1);
        owners[i] = cluster.query_shared_rank(theirs) + 10 * grid.cluster_rank();
    }
    cluster.sync();
    atomicAdd(counts + cluster.thread_rank(), mine[threadIdx.x]);
}

__global__ void meetAcrossBranches(const int* x, int* out) {
    __shared__ int s[64];
    int t = threadIdx.x;
    if (t % 2) {
        s[t] = x[t];
        __syncwarp();
        out[t] = s[t - 1];
        out[64 + t] = __shfl_xor_sync(0xffffffff, x[t], 1);
        out[128 + t] = __popc(__ballot_sync(0xffffffff, x[t] > 0));
    } else {
        s[t] = -x[t];
        __syncwarp();
        out[t] = 2 * s[t + 1];
        out[64 + t] = 3 * __shfl_xor_sync(0xffffffff, 7, 1);
        out[128 + t] = -__popc(__ballot_sync(0xffffffff, true));
    }
}

template <class T> __global__ void addBatched(const T* const* __restrict__ in, T* out[], int shift) {
    if (in[blockIdx.x]) out[blockIdx.x][threadIdx.x] += in[blockIdx.x][threadIdx.x + shift];
}

template <class T> void launch(int blocks, T* in, T* out) { reduce<T, 64, true><<<blocks, 64, 64 * sizeof(T)>>>(in, out, 1); }
template void launch<float>(int, float*, float*);
#endif
