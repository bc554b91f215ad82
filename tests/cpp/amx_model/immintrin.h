// A model of the instructions that src/cpu/isa/amx.cpp uses, by Intel's descriptions. In place of
// the compiler's header, it lets that file's logic run on any processor.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "formats/scalars.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
using __m128i = long long __attribute__((vector_size(16)));
using __m256i = long long __attribute__((vector_size(32)));
using __m512i = long long __attribute__((vector_size(64)));
using __m512bh = short __attribute__((vector_size(64)));
using __m512 = float __attribute__((vector_size(64)));

namespace model {

using U8 = std::uint8_t;
using U16 = std::uint16_t;
using U32 = std::uint32_t;

template <typename Lane, typename Vector>
Lane lane(const Vector& vector, int index) {
  Lane value;
  std::memcpy(&value, reinterpret_cast<const char*>(&vector) + index * sizeof value, sizeof value);
  return value;
}

template <typename Lane, typename Vector = __m512i, typename Rule>
Vector lanes(const Rule& rule) {
  std::array<Lane, sizeof(Vector) / sizeof(Lane)> values;
  for (int i = 0; i < std::ssize(values); ++i) values[i] = static_cast<Lane>(rule(i));
  return __builtin_bit_cast(Vector, values);
}

inline float flushed(float value) { return std::abs(value) < 0x1p-126F ? value * 0 : value; }

inline float bf16(U16 bits) { return flushed(moefuse::decode_bf16(bits)); }

[[gnu::noinline]] inline __m512i unpack(__m512i even, __m512i odd, int half) {
  return lanes<U8>([&](int i) {
    return lane<U8>(i % 2 == 0 ? even : odd, i / 16 * 16 + half * 8 + i % 16 / 2);
  });
}

struct TileConfig {
  U8 palette;
  std::array<U8, 15> reserved;
  std::array<U16, 16> row_bytes;
  std::array<U8, 16> rows;
};

inline thread_local TileConfig config;
inline thread_local std::array<std::array<__m512, 16>, 8> tiles;

// The processor would fault.
inline void require(bool condition) {
  if (!condition) throw std::logic_error("the tiles' configuration does not allow this");
}

inline int rows_of(int tile) {
  require(config.palette == 1 && config.row_bytes[tile] == 64);
  require(config.rows[tile] >= 1 && config.rows[tile] <= 16);
  return config.rows[tile];
}

[[gnu::noinline]] inline __m512 dot_pairs(__m512 sums, __m512i left, __m512i right) {
  return lanes<float, __m512>([&](int i) {
    const auto product = [&](int at) {
      return double{bf16(lane<U16>(left, at))} * bf16(lane<U16>(right, at));
    };
    return flushed(static_cast<float>(sums[i] + product(2 * i) + product(2 * i + 1)));
  });
}

}  // namespace model

#define LANES(Lane, Vector, rule)                                             \
  {                                                                           \
    using namespace model;                                                    \
    return lanes<Lane, Vector>([&]([[maybe_unused]] int i) { return rule; }); \
  }

// clang-format off
[[gnu::noinline]] inline __m512i _mm512_set1_epi8(char a) LANES(U8, __m512i, a)
[[gnu::noinline]] inline __m512i _mm512_set1_epi16(short a) LANES(U16, __m512i, a)
[[gnu::noinline]] inline __m512i _mm512_set1_epi32(int a) LANES(U32, __m512i, a)
[[gnu::noinline]] inline __m256i _mm256_set1_epi16(short a) LANES(U16, __m256i, a)
[[gnu::noinline]] inline __m512i _mm512_cvtepu8_epi32(__m128i a) LANES(U32, __m512i, lane<U8>(a, i))
[[gnu::noinline]] inline __m512i _mm512_cvtepu16_epi32(__m256i a) LANES(U32, __m512i, lane<U16>(a, i))
[[gnu::noinline]] inline __m256i _mm512_cvtepi32_epi16(__m512i a) LANES(U16, __m256i, lane<U32>(a, i))
[[gnu::noinline]] inline __m256i _mm256_cvtepi8_epi16(__m128i a) LANES(U16, __m256i, lane<std::int8_t>(a, i))
[[gnu::noinline]] inline __m256i _mm256_slli_epi16(__m256i a, int n) LANES(U16, __m256i, lane<U16>(a, i) << n)
[[gnu::noinline]] inline __m512 _mm512_cvtph_ps(__m256i a) LANES(float, __m512, moefuse::decode_fp16(lane<U16>(a, i)))
[[gnu::noinline]] inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c)
  LANES(float, __m512, std::fma(a[i], b[i], c[i]))
[[gnu::noinline]] inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low)
  LANES(U16, __m512bh, moefuse::encode_bf16(flushed(i < 16 ? low[i] : high[i - 16])))
[[gnu::noinline]] inline __m512i _mm512_sub_epi8(__m512i a, __m512i b)
  LANES(U8, __m512i, lane<U8>(a, i) - lane<U8>(b, i))
[[gnu::noinline]] inline __m512i _mm512_add_epi16(__m512i a, __m512i b)
  LANES(U16, __m512i, lane<U16>(a, i) + lane<U16>(b, i))
[[gnu::noinline]] inline __m512i _mm512_subs_epu16(__m512i a, __m512i b)
  LANES(U16, __m512i, std::max(lane<U16>(a, i) - lane<U16>(b, i), 0))
[[gnu::noinline]] inline __m512 _mm512_permutexvar_ps(__m512i index, __m512 a)
  LANES(float, __m512, a[lane<U32>(index, i) % 16])
[[gnu::noinline]] inline __m512i _mm512_permutexvar_epi16(__m512i index, __m512i a)
  LANES(U16, __m512i, lane<U16>(a, lane<U16>(index, i) % 32))
[[gnu::noinline]] inline __m512i _mm512_mask_permutexvar_epi8(__m512i kept, std::uint64_t mask, __m512i index, __m512i a)
  LANES(U8, __m512i, (mask >> i & 1) != 0 ? lane<U8>(a, lane<U8>(index, i) % 64) : lane<U8>(kept, i))
[[gnu::noinline]] inline __m512i _mm512_permutex2var_epi8(__m512i a, __m512i index, __m512i b)
  LANES(U8, __m512i, lane<U8>((lane<U8>(index, i) & 64) == 0 ? a : b, lane<U8>(index, i) % 64))
// clang-format on

#undef LANES

            inline __m512i _mm512_unpacklo_epi8(__m512i a, __m512i b) {
  return model::unpack(a, b, 0);
}
[[gnu::noinline]] inline __m512i _mm512_unpackhi_epi8(__m512i a, __m512i b) {
  return model::unpack(a, b, 1);
}

[[gnu::noinline]] inline __m512i _mm512_ternarylogic_epi32(__m512i a, __m512i b, __m512i c,
                                                           int table) {
  __m512i result{};
  for (int row = 0; row < 8; ++row) {
    if ((table >> row & 1) == 0) continue;
    result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
  }
  return result;
}

[[gnu::noinline]] inline std::uint64_t _mm512_cmpge_epu8_mask(__m512i a, __m512i b) {
  std::uint64_t mask = 0;
  for (int i = 0; i < 64; ++i) {
    mask |= std::uint64_t{model::lane<model::U8>(a, i) >= model::lane<model::U8>(b, i)} << i;
  }
  return mask;
}

[[gnu::noinline]] inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  return model::dot_pairs(sums, __builtin_bit_cast(__m512i, a), __builtin_bit_cast(__m512i, b));
}

[[gnu::noinline]] inline void _tile_storeconfig(void* to) {
  std::memcpy(to, &model::config, sizeof model::config);
}

[[gnu::noinline]] inline void _tile_loadconfig(const void* from) {
  std::memcpy(&model::config, from, sizeof model::config);
  model::tiles = {};
}

[[gnu::noinline]] inline void _tile_zero(int tile) {
  std::memset(&model::tiles[tile], 0, 64UL * model::rows_of(tile));
}

[[gnu::noinline]] inline void _tile_loadd(int tile, const void* from, std::int64_t stride) {
  for (int row = 0; row < model::rows_of(tile); ++row) {
    std::memcpy(&model::tiles[tile][row], static_cast<const char*>(from) + row * stride, 64);
  }
}

[[gnu::noinline]] inline void _tile_stored(int tile, void* to, std::int64_t stride) {
  for (int row = 0; row < model::rows_of(tile); ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, &model::tiles[tile][row], 64);
  }
}

[[gnu::noinline]] inline void _tile_dpbf16ps(int sums, int left, int right) {
  using namespace model;
  require(rows_of(sums) == rows_of(left) && rows_of(right) == 16);
  for (int row = 0; row < rows_of(sums); ++row) {
    for (int output = 0; output < 16; ++output) {
      std::array<float, 2> chains{};  // Of even and of odd columns.
      for (int column = 0; column < 32; ++column) {
        const float input = bf16(lane<U16>(tiles[left][row], column));
        const float weight = bf16(lane<U16>(tiles[right][column / 2], 2 * output + column % 2));
        chains[column % 2] = flushed(std::fma(input, weight, chains[column % 2]));
      }
      tiles[sums][row][output] = flushed(tiles[sums][row][output] + flushed(chains[0] + chains[1]));
    }
  }
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
