// Standard normal noise from ChaCha20. noise.py lays out the stream.
#include <ATen/cpu/vec/vec.h>
#include <cstring>

namespace noise {
using Floats = at::vec::Vectorized<float>;
constexpr int kLanes = Floats::size();
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef float Reals __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));
static_assert(16 % kLanes == 0);

struct Stream { const uint32_t* key; uint64_t leaf; uint32_t substream; };

template <int n> C10_ALWAYS_INLINE Words rotated(Words x) {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__clang__)
    if constexpr (n % 8 == 0) {  // one shuffle, where the shifts take three instructions
        Bytes from;
#pragma GCC unroll 64
        for (int i = 0; i < 4 * kLanes; i++) from[i] = (i & ~3) | ((i - n / 8) & 3);
        return (Words)__builtin_shuffle((Bytes)x, from);
    }
#endif
    return x << n | x >> (32 - n);
}

C10_ALWAYS_INLINE void mix(Words& a, Words& b, Words& c, Words& d) {
    a += b, d = rotated<16>(d ^ a), c += d, b = rotated<12>(b ^ c);
    a += b, d = rotated<8>(d ^ a), c += d, b = rotated<7>(b ^ c);
}

// Consecutive blocks, one in each lane.
C10_ALWAYS_INLINE void blocks(Stream s, uint32_t counter, Words* out) {
    const uint32_t* k = s.key;
    const uint32_t start[16] = {
        0x61707865, 0x3320646e, 0x79622d32, 0x6b206574, k[0], k[1], k[2], k[3], k[4], k[5], k[6],
        k[7], counter, uint32_t(s.leaf), uint32_t(s.leaf >> 32), s.substream};
    Words x[16], lane;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; i++) lane[i] = i;
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) x[i] = Words{} + start[i];
    x[12] += lane;
#pragma GCC unroll 1
    for (int round = 0; round < 10; round++) {
        mix(x[0], x[4], x[8], x[12]), mix(x[1], x[5], x[9], x[13]);
        mix(x[2], x[6], x[10], x[14]), mix(x[3], x[7], x[11], x[15]);
        mix(x[0], x[5], x[10], x[15]), mix(x[1], x[6], x[11], x[12]);
        mix(x[2], x[7], x[8], x[13]), mix(x[3], x[4], x[9], x[14]);
    }
    x[12] += lane;
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) out[i] = x[i] + start[i];
}

C10_ALWAYS_INLINE Reals real(Ints x) { return __builtin_convertvector(x, Reals); }
C10_ALWAYS_INLINE Floats floats(Reals x) { return Floats::loadu(&x); }

// The tail of a series in `x`, by Horner's scheme.
template <typename... Rest> C10_ALWAYS_INLINE Floats series(Floats x, float first, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) return Floats(first);
    else return at::vec::fmadd(series(x, rest...), x, Floats(first));
}

// sqrt(-2 log u), from the offset of u. The library's logarithm and sine cost three times as much.
C10_ALWAYS_INLINE Floats radius(Reals offset) {
    const Reals u = offset + (Reals)((Ints)offset >> 31 & 0x3f800000);
    const Ints exponent = ((Ints)u - 0x3f3504f3) >> 23;  // leaves a mantissa within [1/√2, √2)
    const Reals mantissa = (Reals)((Ints)u - exponent * (1 << 23));
    const Floats s = floats((exponent == 0 ? offset : mantissa - 1.0f) / (-1.0f - mantissa));
    const Floats rest = s * series(s * s, 4.0f, 4.0f / 3, 4.0f / 5, 4.0f / 7, 4.0f / 9);
    return at::vec::fmadd(floats(real(exponent)), Floats(-1.38629436f), rest).sqrt();
}

// sin(πx), for |x| <= ½.
C10_ALWAYS_INLINE Floats sine(Floats x) {
    return x * series(x * x, 3.14159265f, -5.16771278f, 2.55016404f, -0.599264529f, 0.0821458866f,
                      -0.00737043095f, 0.000466302806f);
}

__attribute__((noinline)) inline void lengthen(Stream s, uint32_t counter, const Words* x, Reals* rest) {
    Words more[16];
    blocks({s.key, s.leaf, s.substream | 1u << 31}, counter, more);
    for (int pair = 0; pair < 8; pair++)
        for (int i = 0; i < kLanes; i++)
            if ((x[pair][i] & 0x7fffffff) < 1 << 16)
                rest[pair][i] = ((more[pair][i] & 0x7fffffff) + 0.5) * 0x1p-31;
}

inline void tile(Stream s, int64_t number, float* out) {
    for (int lane = 0; lane < 16; lane += kLanes) {
        Words x[16];
        Reals rest[8];
        blocks(s, 16 * number + lane, x);
        Ints is_short{};
        for (int pair = 0; pair < 8; pair++)
            is_short |= (Ints)(x[pair] & 0x7fff0000) == 0, rest[pair] = Reals{} + 0.5f;
        uint64_t parts[kLanes / 2], any = 0;
        std::memcpy(parts, &is_short, sizeof parts);
        for (uint64_t part : parts) any |= part;
        if (C10_UNLIKELY(any)) lengthen(s, 16 * number + lane, x, rest);
        Floats r[8];
        for (int pair = 0; pair < 8; pair++) {
            const Reals low = (real((Ints)x[pair + 8] & 0xff) + rest[pair]) * 0x1p-7f;
            r[pair] = radius((real((Ints)(x[pair] << 1)) + low) * 0x1p-32f);
        }
        for (int pair = 0; pair < 8; pair++) {
            const Floats angle = floats((real((Ints)x[pair + 8] >> 8) + 0.5f) * 0x1p-24f);
            const Floats sign = floats((Reals)(x[pair] & 0x80000000));
            ((r[pair] ^ sign) * sine(Floats(0.5f) - angle.abs())).store(out + 16 * pair + lane);
            (r[pair] * sine(angle)).store(out + 16 * (pair + 8) + lane);
        }
    }
}

inline void tile(Stream s, int64_t number, double* out) {
    for (int lane = 0; lane < 16; lane += kLanes) {
        Words x[16];
        blocks(s, 16 * number + lane, x);
        for (int pair = 0; pair < 4; pair++)
            for (int i = 0; i < kLanes; i++) {
                const int32_t a = x[pair][i], high = x[pair][i] << 1, b = x[pair + 8][i];
                const double offset = (high + (x[pair + 4][i] + 0.5) * 0x1p-31) * 0x1p-32;
                const double whole = offset < 0, u = whole + offset;
                const double angle = M_PI * ((b + (x[pair + 12][i] + 0.5) * 0x1p-32) * 0x1p-32);
                const double r = std::sqrt(2 * ((u - whole) - offset - std::log(u)));
                out[16 * pair + lane + i] = (a < 0 ? -r : r) * std::cos(angle);
                out[16 * (pair + 4) + lane + i] = r * std::sin(angle);
            }
    }
}

// `count` normals from `start` on, for each of `substreams` consecutive substreams.
template <typename T>
inline void draw(T* out, Stream s, int64_t start, int64_t count, int substreams) {
    constexpr int64_t width = 1024 / sizeof(T);
    for (; substreams--; s.substream++)
        for (int64_t at = start, end = start + count; at < end;) {
            const int64_t skipped = at % width, taken = std::min(width - skipped, end - at);
            alignas(64) T spare[width];
            tile(s, at / width, taken == width ? out : spare);
            if (taken < width) std::memcpy(out, spare + skipped, taken * sizeof(T));
            at += taken, out += taken;
        }
}
}  // namespace noise
