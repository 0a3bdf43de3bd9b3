// Loads and conversions for loops over 8-bit state, which with AVX2 take four vectors at a time.
// Torch's own go through the stack, lane by lane.

namespace at::vec { inline namespace CPU_CAPABILITY {

template <typename T, typename Part> C10_ALWAYS_INLINE VectorizedN<T, 4> of_parts(Part part) {
    VectorizedN<T, 4> all;
    all[0] = part(0), all[1] = part(1), all[2] = part(2), all[3] = part(3);
    return all;
}

C10_ALWAYS_INLINE VectorizedN<float, 4> floats_of_bytes(const int8_t* from, int64_t count) {
    int8_t tail[32] = {};
    if (count != 32) from = (const int8_t*)std::memcpy(tail, from, count);
    return of_parts<float>([&](int at) {
        __m128i bytes = _mm_loadl_epi64((const __m128i*)(from + 8 * at));
        return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
    });
}

#define CONVERSION(To, to_count, From, from_count, ...)                                          \
    template <> struct VecConvert<To, to_count, From, from_count> {                              \
        static C10_ALWAYS_INLINE VectorizedN<To, to_count> apply(                                \
            const VectorizedN<From, from_count>& x) { __VA_ARGS__ }                              \
    };

CONVERSION(int32_t, 4, float, 4,
    return of_parts<int32_t>([&](int at) { return _mm256_cvttps_epi32(x[at]); });)
// Packing saturates, where a cast wraps round, so it is given only the low bytes.
CONVERSION(int8_t, 1, int32_t, 4,
    auto low = x & VectorizedN<int32_t, 4>(0xFF);
    __m256i mixed = _mm256_packus_epi16(_mm256_packus_epi32(low[0], low[1]),
                                        _mm256_packus_epi32(low[2], low[3]));
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    return Vectorized<int8_t>(_mm256_permutevar8x32_epi32(mixed, order));)

#define SHORT_FLOAT(T)                                                                           \
    CONVERSION(float, 4, T, 2, return of_parts<float>([&](int at) {                              \
        return convert<float, 2, T, 1>(x[at / 2])[at % 2];                                       \
    });)                                                                                         \
    CONVERSION(T, 2, float, 4, return {convert_from_float<T>(x[0], x[1]),                        \
                                       convert_from_float<T>(x[2], x[3])};)
SHORT_FLOAT(BFloat16)
SHORT_FLOAT(Half)

}}
