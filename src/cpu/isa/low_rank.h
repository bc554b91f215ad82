// The two products of a LoRA adapter, whose matrices are plain rows of BF16.
#pragma once

#include "cpu/isa/vectors.h"
#include "cpu/kernel.h"

namespace moefuse::cpu {
namespace {

template <typename Isa>
typename Isa::Floats load_floats(const float* from) {
  return load<typename Isa::Floats>(from);
}

template <typename Isa>
typename Isa::Floats load_floats(const std::uint16_t* from) {
  return same_bits<typename Isa::Floats>(
      Isa::load_halves(reinterpret_cast<const std::uint8_t*>(from)) << 16);
}

template <typename Isa>
void multiply_rows(const std::uint16_t* matrix, int rows, int columns, const void* input,
                   float* out) {
  constexpr int kRows = 8;
  for (int first = 0; first < rows; first += kRows, matrix += std::int64_t{kRows} * columns) {
    typename Isa::Floats sums[kRows] = {};
    for (std::int64_t column = 0; column < columns; column += Isa::kLanes) {
      const auto values = load_floats<Isa>(static_cast<const typename Isa::Input*>(input) + column);
#pragma GCC unroll 8
      for (std::int64_t row = 0; row < kRows; ++row) {
        sums[row] = Isa::fma(load_floats<Isa>(matrix + row * columns + column), values, sums[row]);
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      float total = 0;
      for (int lane = 0; lane < Isa::kLanes; ++lane) total += sums[row][lane];
      out[first + row] = total;
    }
  }
}

// Adds what the adapters give to the projections of the band that starts at `first_output`.
template <typename Isa>
[[gnu::noinline]] void add_adapters(const BandTask& task, int first_output,
                                    BandRow<Isa>* projections) {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  const BandAdapters adapters = task.adapters;
  const int output_vectors = Isa::kVectors / (task.gated ? 2 : 1);
  // Each vector's first row. Vectors past the end, whose results are dropped, repeat the first.
  std::int64_t rows[Isa::kVectors];
  for (int v = 0; v < Isa::kVectors; ++v) {
    const int output = first_output + v % output_vectors * Isa::kLanes;
    rows[v] = adapters.first_rows[v / output_vectors] +
              std::int64_t{adapters.row_step} * (output < task.end_output ? output : first_output);
  }

  // The band's rows of one B, as lines of BF16 pairs.
  std::uint32_t lines[kMaxRank / 2][Isa::kVectors][Isa::kLanes];
  const std::uint16_t* transposed = nullptr;
  for (int t = 0; t < task.tokens; ++t) {
    const TokenAdapter token = adapters.tokens[t];
    for (int v = 0; token.delta != nullptr && v < Isa::kVectors; ++v) {
      std::uint16_t halves[Isa::kLanes];
      for (int lane = 0; lane < Isa::kLanes; ++lane)
        halves[lane] = token.delta[rows[v] + lane * adapters.row_step];
      projections[t].vectors[v] += load_floats<Isa>(halves);
    }
    if (token.b == nullptr) continue;
    for (int v = 0; token.b != transposed && v < Isa::kVectors; ++v) {
      for (int lane = 0; lane < Isa::kLanes; ++lane) {
        const std::uint16_t* row = token.b + (rows[v] + lane * adapters.row_step) * adapters.rank;
        for (int first = 0; first < adapters.rank / 2; first += 8) {
          const int next_band = output_vectors * Isa::kLanes * adapters.row_step * adapters.rank;
          __builtin_prefetch(row + 2 * first + next_band, 0, 2);
#pragma GCC unroll 8
          for (int pair = 0; pair < 8; ++pair)
            lines[first + pair][v][lane] = load<std::uint32_t>(row + 2 * (first + pair));
        }
      }
    }
    transposed = token.b;

    Floats even[Isa::kVectors] = {};
    Floats odd[Isa::kVectors] = {};
    for (int pair = 0; pair < adapters.rank / 2; ++pair) {
#pragma GCC unroll 4
      for (int v = 0; v < Isa::kVectors; ++v) {
        const auto words = load<Words>(lines[pair][v]);
        even[v] =
            Isa::fma(same_bits<Floats>(words << 16), splat<Isa>(token.low[2 * pair]), even[v]);
        odd[v] = Isa::fma(same_bits<Floats>(words & 0xFFFF0000U),
                          splat<Isa>(token.low[2 * pair + 1]), odd[v]);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < Isa::kVectors; ++v) projections[t].vectors[v] += even[v] + odd[v];
  }
}

}  // namespace
}  // namespace moefuse::cpu
