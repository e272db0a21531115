// What else C++ and the maths library compile to.
#include <cmath>
#include <cstdint>
#include <cuda_fp16.h>

struct Big { float a; double b; char c[3]; };

__device__ __noinline__ Big bump(Big big, int i, float* also) {
    big.a += big.c[i % 3];
    *also = big.b;
    return big;
}
__device__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

__device__ __noinline__ bool is_odd(unsigned n);
__device__ __noinline__ bool is_even(unsigned n) { return n == 0 || !is_even(n - 1) || (n > 100 && is_odd(n - 1)); }
__device__ __noinline__ bool is_odd(unsigned n) { return !is_even(n); }

// Each level has an array of its own, which the next one reads.
__device__ __noinline__ int nested(const int* outer, int depth) {
    int own[4];
    for (int i = 0; i < 4; i++) own[i] = outer[(i + depth) % 4] + 1;
    return depth ? nested(own, depth - 1) + own[depth % 4] : own[0];
}

__device__ __noinline__ float neighbour(float x) {
    __shared__ float all[32];
    __syncthreads();
    all[threadIdx.x] = x;
    __syncthreads();
    return all[threadIdx.x ^ 1];
}

__device__ float plus(float a, float b) { return a + b; }
__device__ float times(float a, float b) { return a * b; }
typedef float (*Operation)(float, float);
__device__ Operation operations[2] = {plus, times};
__device__ const char* words[2] = {"a", "bc"};

struct Shape { __device__ virtual int corners() const { return 0; } };
struct Square : public Shape { __device__ int corners() const override { return 4; } };

__global__ void calls(float (*out)[32]) {
    int t = threadIdx.x, start[4] = {0, 10, 20, 30};
    out[5][t] = neighbour(neighbour(t) * t);  // its barriers come before the lanes part in the recursions
    out[0][t] = bump({1.0f, 0.5 * t, {1, 2, 3}}, t, &out[1][t]).a;
    out[2][t] = fibonacci(t % 9);
    out[3][t] = is_odd(t);
    out[4][t] = nested(start, t % 3);
    out[6][t] = operations[t % 2](t, 3) + words[t % 2][0];
    Shape circle;
    Square square;
    const Shape* volatile shape = t % 3 ? &circle : &square;
    out[7][t] = shape->corners();
}

__global__ void endless(int* x) { *x = fibonacci(*x); }

template <class Real>
__global__ void maths(const Real* in, Real* out) {
    Real x = in[threadIdx.x], small = x / (1 + fabs(x)), size = fabs(x);
    Real results[] = {
        sin(x), cos(x), tan(small), exp(small), log(size), pow(size, small), std::sqrt(size), cbrt(x), tanh(x), erf(x),
        erfc(small), atan2(x, small + 2), asin(small), acos(small), sinh(small), log1p(size), expm1(small), log2(size),
        exp2(small), fmod(x, Real(3)), hypot(x, small), lgamma(size), round(x), floor(x), rsqrt(size), 1 / x,
        erfinv(small / 2), normcdf(small), sinpi(small), ldexp(x, 3), log10(size), Real(isnan(x) || isinf(x)),
    };
    for (int i = 0; i < sizeof(results) / sizeof(Real); i++) out[i * blockDim.x + threadIdx.x] = results[i];
}

__device__ float atomicMax(float* address, float value) {
    int old = __float_as_int(*(volatile float*)address), seen;
    do {
        seen = old;
        old = atomicCAS((int*)address, seen, __float_as_int(fmaxf(value, __int_as_float(seen))));
    } while (seen != old);
    return __int_as_float(old);
}

__global__ void atomics(int* i, unsigned long long* u, float* f, double* d, half* h) {
    int t = threadIdx.x;
    atomicAdd(i, t), atomicSub(i + 1, t), atomicMin(i + 2, -t), atomicMax(i + 3, t), atomicOr(i + 4, t);
    atomicAnd(i + 5, t), atomicXor(i + 6, t + 1), atomicExch(i + 7, 5), atomicCAS(i + 8, 0, 9);
    atomicInc((unsigned*)i + 9, 9), atomicDec((unsigned*)i + 10, 9), atomicAdd_block(i + 11, 1), atomicAdd_system(i + 12, 1);
    atomicAdd(u, 1ull << 33), atomicMax(u + 1, (unsigned long long)t << 32);
    atomicAdd(f, 0.5f), atomicMax(f + 1, float(t)), atomicAdd(d, 0.25);
    atomicAdd(h, __float2half(1)), atomicAdd((half2*)h + 1, __floats2half2_rn(1, 2));
#if __CUDA_ARCH__ >= 900
    atomicAdd((float2*)f + 1, make_float2(1, 2));
#else
    atomicAdd(f + 2, 1), atomicAdd(f + 3, 2);
#endif
}

enum class Mode : uint8_t { COPY, NEGATE };
struct Nested { short small; struct { char tag; double wide; } inner; float list[2]; half rough; };

__global__ void by_value(double* out, float3 point, int2 pair, dim3 extent, Nested nested, Mode mode, char letter,
                         unsigned short count, long long large, double exact, bool flag, half2 two) {
    double values[] = {point.z, double(pair.y), double(extent.z), double(nested.small), double(nested.inner.tag),
                       nested.inner.wide, nested.list[1], float(nested.rough), double(mode == Mode::NEGATE),
                       double(letter), double(count), double(large), exact, double(flag), __high2float(two)};
    for (int i = 0; i < 15; i++) out[i] = values[i];
}

struct Add { float amount; __device__ float operator()(float x) const { return x + amount; } };
struct Negate { __device__ float operator()(float x) const { return -x; } };

template <class Op>
__global__ void apply(float* x, Op op) { x[threadIdx.x] = op(x[threadIdx.x]); }

__global__ void divide(const unsigned __int128* a, const unsigned __int128* b, unsigned __int128* out) {
    int t = threadIdx.x;
    out[2 * t] = a[t] / b[t];
    out[2 * t + 1] = a[t] % b[t];
}
