// Has the compiler describe a kernel's parameters as a list of numbers, which kernel/reflection.py reads.
//
// A type is its kind, its size and its alignment. Then comes, for a pointer, the type that it points to; for an array,
// its length and its element; and for a struct, the number of its members and each of them.
namespace cookbook_types {

enum Kind { OPAQUE, BOOL, SIGNED, UNSIGNED, CHAR, FLOAT, BFLOAT, E4M3, E5M2, POINTER, ARRAY, STRUCT };

template <int... N> struct List {};
template <class... L> struct Join { using type = List<>; };
template <int... N> struct Join<List<N...>> { using type = List<N...>; };
template <int... M, int... N, class... L> struct Join<List<M...>, List<N...>, L...> : Join<List<M..., N...>, L...> {};

template <class T, int KIND, class... Rest> using Entry = Join<List<KIND, sizeof(T), alignof(T)>, Rest...>;

// Numbers, and vectors of floats. All else is opaque.
template <class T, bool = __is_enum(T)> struct Number : Join<List<OPAQUE, 1, 1>> {};
template <class T> using Integer = Entry<T, (T(-1) < T(0)) ? SIGNED : UNSIGNED>;
template <class T> struct Number<T, true> : Integer<__underlying_type(T)> {};
template <> struct Number<signed char> : Integer<signed char> {};
template <> struct Number<unsigned char> : Integer<unsigned char> {};
template <> struct Number<short> : Integer<short> {};
template <> struct Number<unsigned short> : Integer<unsigned short> {};
template <> struct Number<int> : Integer<int> {};
template <> struct Number<unsigned> : Integer<unsigned> {};
template <> struct Number<long> : Integer<long> {};
template <> struct Number<unsigned long> : Integer<unsigned long> {};
template <> struct Number<long long> : Integer<long long> {};
template <> struct Number<unsigned long long> : Integer<unsigned long long> {};
template <class T, class E> using Vector = Entry<T, ARRAY, List<sizeof(T) / sizeof(E)>, typename Number<E>::type>;
template <> struct Number<bool> : Entry<bool, BOOL> {};
template <> struct Number<char> : Entry<char, CHAR> {};
template <> struct Number<float> : Entry<float, FLOAT> {};
template <> struct Number<double> : Entry<double, FLOAT> {};
template <> struct Number<half> : Entry<half, FLOAT> {};
template <> struct Number<bfloat16> : Entry<bfloat16, BFLOAT> {};
template <> struct Number<e4m3> : Entry<e4m3, E4M3> {};
template <> struct Number<float2> : Vector<float2, float> {};
template <> struct Number<float3> : Vector<float3, float> {};
template <> struct Number<float4> : Vector<float4, float> {};
template <> struct Number<double2> : Vector<double2, double> {};
template <> struct Number<dim3> : Vector<dim3, unsigned> {};
#ifdef __CUDA_BF16_H__
template <> struct Number<__half> : Entry<__half, FLOAT> {};
template <> struct Number<__half2> : Vector<__half2, __half> {};
template <> struct Number<__nv_bfloat16> : Entry<__nv_bfloat16, BFLOAT> {};
template <> struct Number<__nv_bfloat162> : Vector<__nv_bfloat162, __nv_bfloat16> {};
#endif
#ifdef __CUDA_FP8_H__
template <> struct Number<__nv_fp8_e4m3> : Entry<__nv_fp8_e4m3, E4M3> {};
template <> struct Number<__nv_fp8_e5m2> : Entry<__nv_fp8_e5m2, E5M2> {};
#endif

template <class T> struct Pointee : Number<T> {};
template <class T> struct Pointee<const T> : Pointee<T> {};
template <class T> struct Pointee<volatile T> : Pointee<T> {};
template <class T> struct Pointee<const volatile T> : Pointee<T> {};
template <class T> struct Pointee<T*> : Entry<T*, POINTER, typename Pointee<T>::type> {};
template <class T> struct Pointee<T* __restrict__> : Pointee<T*> {};
template <class T, size_t N> struct Pointee<T[N]> : Pointee<T> {};
template <class T, size_t N> struct Pointee<const T[N]> : Pointee<T> {};

template <class T> struct Type;
template <class... T> struct Members : Join<List<sizeof...(T)>, typename Type<T>::type...> {};

// A struct has N members if N pairs of braces are the most that initialise it. The highest rank is tried first.
template <int N> struct Rank : Rank<N - 1> {};
template <> struct Rank<0> {};
template <class T> __device__ List<0> count(T&, Rank<0>, int);
template <class T> __device__ Members<> bound(T&, List<0>);
MEMBER_OVERLOADS

template <class T> __device__ T& some();
template <class T, class Count> using Struct = Entry<T, STRUCT, typename decltype(bound(some<T>(), Count()))::type>;
template <class T, class Known, bool IS_PLAIN_STRUCT> struct Value { using type = Known; };
template <class T> struct Value<T, List<OPAQUE, 1, 1>, false> : Entry<T, OPAQUE> {};
template <class T> struct Value<T, List<OPAQUE, 1, 1>, true>
    : Struct<T, decltype(count(some<T>(), Rank<MOST_MEMBERS>(), 0))> {};

template <class T> struct Type : Value<T, typename Number<T>::type, __is_class(T) && __is_aggregate(T)> {};
template <class T> struct Type<const T> : Type<T> {};
template <class T> struct Type<T*> : Entry<T*, POINTER, typename Pointee<T>::type> {};
template <class T> struct Type<T* __restrict__> : Type<T*> {};
template <class T, size_t N> struct Type<T[N]> : Entry<T[N], ARRAY, List<N>, typename Type<T>::type> {};
template <class T, size_t N> struct Type<const T[N]> : Type<T[N]> {};

// A parameter whose members were counted in the source: -1 if they were not, and 0 if they cannot be listed.
template <class T, int COUNT> struct Counted : Struct<T, List<COUNT>> {};
template <class T> struct Counted<T, -1> : Type<T> {};
template <class T> struct Counted<T, 0> : Entry<T, OPAQUE> {};

template <class Kernel, class Counts, bool ONE_FOR_EACH> struct Each;
template <class... T, class Counts> struct Each<void (*)(T...), Counts, false> : Members<T...> {};
template <class... T, int... COUNT> struct Each<void (*)(T...), List<COUNT...>, true>
    : Join<List<sizeof...(T)>, typename Counted<T, COUNT>::type...> {};

template <class Kernel, class Counts, class... Variables> struct Parameters;
template <class... T, int... COUNT, class... Variables> struct Parameters<void (*)(T...), List<COUNT...>, Variables...>
    : Join<typename Each<void (*)(T...), List<COUNT...>, sizeof...(T) == sizeof...(COUNT)>::type,
           typename Members<Variables...>::type> {};

// The numbers can be read in this variable's mangled name.
template <class Numbers> __device__ char description;

}  // namespace cookbook_types
