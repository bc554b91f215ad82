// The one CPU kernel, over an instruction set `Isa`.
//
// A group's codes are multiplied as they are, in registers, and its scales then carry the partial
// sums into FP32 totals. So no weight is ever rounded, and a token's result is the same whichever
// tile, regime or thread computes it.
#pragma once

#include <type_traits>

#include "cpu/isa/low_rank.h"
#include "cpu/isa/vectors.h"
#include "cpu/kernel.h"
#include "formats/table.h"

namespace moefuse::cpu {
namespace {

constexpr int kCacheLine = 64;
constexpr int kUnitColumns = 8;  // One trip of the inner loop: whole lines of every element.
constexpr int kPrefetchBytes = 3072;

// Where a tile finds its operands. Packed is the weights themselves, and Decoded a panel.
template <typename Isa, Element kElement>
struct Packed {
  static constexpr int kLineBytes = 4 * Isa::kLanes;
  static constexpr int kLineSteps = 32 / bits_per_element(kElement) / Isa::kStepColumns;
  static constexpr int kUnitBytes =
      kUnitColumns / Isa::kStepColumns / kLineSteps * Isa::kVectors * kLineBytes;

  static typename Isa::Operand operand(const std::uint8_t* unit, int step, int vector) {
    const int line = step / kLineSteps * Isa::kVectors + vector;
    return Isa::template decode<kElement>(unit + line * kLineBytes, step % kLineSteps);
  }
};

template <typename Isa>
struct Decoded {
  static constexpr int kLineBytes = 4 * Isa::kLanes;
  static constexpr int kUnitBytes = kUnitColumns / Isa::kStepColumns * Isa::kVectors * kLineBytes;

  static typename Isa::Operand operand(const std::uint8_t* unit, int step, int vector) {
    return load<typename Isa::Operand>(unit + (step * Isa::kVectors + vector) * kLineBytes);
  }
};

// Vector by vector: assigning the whole would keep both out of registers.
template <typename Isa>
[[gnu::always_inline]] inline void copy_row(const BandRow<Isa>& from, BandRow<Isa>& to) {
#pragma GCC unroll 4
  for (int v = 0; v < Isa::kVectors; ++v) to.vectors[v] = from.vectors[v];
}

template <typename Isa>
[[gnu::always_inline]] inline BandRow<Isa> group_scales(ScaleKind kind,
                                                        const std::uint8_t* header) {
  using Floats = typename Isa::Floats;
  BandRow<Isa> scales;
  const auto read = [&](int vector_bytes, const auto& decode) {
#pragma GCC unroll 4
    for (int v = 0; v < Isa::kVectors; ++v) scales.vectors[v] = decode(header + v * vector_bytes);
  };
  if (kind == ScaleKind::kFp32) {
    read(4 * Isa::kLanes, [](const std::uint8_t* bytes) { return load<Floats>(bytes); });
  } else if (kind == ScaleKind::kE4M3) {
    read(Isa::kLanes, [](const std::uint8_t* bytes) { return Isa::load_e4m3(bytes); });
  } else if (kind == ScaleKind::kE8M0) {
    read(Isa::kLanes, [](const std::uint8_t* bytes) {
      const auto least = typename Isa::Words{} + (1U << 22);  // 2^-127, for the byte 0.
      const auto bits = Isa::load_bytes(bytes) << 23;
      return same_bits<Floats>(bits < least ? least : bits);
    });
  } else if (kind == ScaleKind::kBf16) {
    read(2 * Isa::kLanes, [](const std::uint8_t* bytes) {
      return same_bits<Floats>(Isa::load_halves(bytes) << 16);
    });
  } else if (kind == ScaleKind::kFp16) {
    read(2 * Isa::kLanes, [](const std::uint8_t* bytes) { return Isa::load_fp16(bytes); });
  } else if (kind == ScaleKind::kTwoBlocks) {
    read(sizeof(TwoBlocks), [](const std::uint8_t* bytes) {
      static constexpr int kLaneNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      const auto blocks = load<TwoBlocks>(bytes);
      return load<typename Isa::Ints>(kLaneNumbers) < static_cast<int>(blocks.lanes_in_first)
                 ? splat<Isa>(blocks.first)
                 : splat<Isa>(blocks.second);
    });
  } else {
    switch (kind) {  // No code. It stops the compiler at a kind that is not read above.
      case ScaleKind::kNone:
      case ScaleKind::kE8M0:
      case ScaleKind::kE4M3:
      case ScaleKind::kBf16:
      case ScaleKind::kFp16:
      case ScaleKind::kFp32:
      case ScaleKind::kTwoBlocks:
        break;
    }
    read(0, [](const std::uint8_t* /*bytes*/) { return splat<Isa>(1.0F); });
  }
  return scales;
}

// Where the run of `size` columns that holds `column` ends, or else `end`.
inline int run_end(const BandFormat& format, int column, int size, int end) {
  const int boundary = column + size - ((column + format.column_offset) & (size - 1));
  return boundary < end ? boundary : end;
}

// Columns [first_column, end_column) of a band, which are whole groups.
struct Stretch {
  const BandFormat* format;
  const std::uint8_t* weights;
  int first_column;
  int end_column;
};

// Brings the next slab in from memory, a little in each trip, while this one is multiplied.
struct Lookahead {
  const std::uint8_t* next;
  int lines_per_unit;
};

// Takes zero point * (sum of the group's inputs) from one token's sums.
template <typename Isa>
[[gnu::always_inline]] inline void subtract_zero_points(BandRow<Isa>& sums,
                                                        const std::uint8_t* zero_points,
                                                        const typename Isa::Input* inputs,
                                                        int columns) {
  typename Isa::Floats input_sum{};
  for (int column = 0; column < columns; column += Isa::kStepColumns) {
    input_sum = Isa::dot(input_sum, Isa::ones(), Isa::broadcast(inputs + column));
  }
#pragma GCC unroll 4
  for (int v = 0; v < Isa::kVectors; ++v) {
    const auto stored =
        same_bits<typename Isa::Ints>(Isa::load_bytes(zero_points + v * Isa::kLanes));
    const auto negated = __builtin_convertvector(128 - stored, typename Isa::Floats);
    sums.vectors[v] = Isa::fma(negated, input_sum, sums.vectors[v]);
  }
}

// The register tile: adds the stretch times `kTokens` inputs to their totals.
template <typename Isa, typename Source, int kTokens, bool kZeroPoints>
[[gnu::noinline]] void multiply_tile(const Stretch& stretch, const void* const* input_rows,
                                     BandRow<Isa>* totals, Lookahead& lookahead) {
  constexpr bool kStreaming = !std::is_same_v<Source, Decoded<Isa>>;
  const BandFormat format = *stretch.format;
  const int end_column = stretch.end_column;
  const std::uint8_t* weights = stretch.weights;
  Lookahead ahead = lookahead;
  const typename Isa::Input* inputs[kTokens];
  constexpr bool kResident = kTokens <= Isa::kResidentTokens;
  BandRow<Isa> resident[kTokens];
#pragma GCC unroll 8
  for (int t = 0; t < kTokens; ++t) {
    inputs[t] = static_cast<const typename Isa::Input*>(input_rows[t]);
    if constexpr (kResident) copy_row(totals[t], resident[t]);
  }

  for (std::int64_t column = stretch.first_column; column < end_column;) {
    const int group_start = static_cast<int>(column);
    const int group_end = run_end(format, group_start, format.group_columns, end_column);
    const std::uint8_t* header = weights;
    weights += format.header_bytes;
    if constexpr (kStreaming) __builtin_prefetch(header + kPrefetchBytes);
    BandRow<Isa> sums[kTokens] = {};
    do {
      if constexpr (kStreaming) {
#pragma GCC unroll 16
        for (int offset = 0; offset < Source::kUnitBytes; offset += kCacheLine) {
          __builtin_prefetch(weights + kPrefetchBytes + offset);
        }
      } else {
        for (int line = 0; line < ahead.lines_per_unit; ++line, ahead.next += kCacheLine) {
          __builtin_prefetch(ahead.next, 0, 2);
        }
      }
#pragma GCC unroll 8
      for (int step = 0; step < kUnitColumns / Isa::kStepColumns; ++step) {
        typename Isa::Operand operands[Isa::kVectors];
#pragma GCC unroll 4
        for (int v = 0; v < Isa::kVectors; ++v) {
          operands[v] = Source::operand(weights, step, v);
          // Pins it in a register, or the compiler would load it again for each token.
          if constexpr (kTokens > 1 && Isa::kLanes > 1) asm("" : "+v"(operands[v]));
        }
#pragma GCC unroll 8
        for (int t = 0; t < kTokens; ++t) {
          const auto input = Isa::broadcast(inputs[t] + column + step * Isa::kStepColumns);
#pragma GCC unroll 4
          for (int v = 0; v < Isa::kVectors; ++v) {
            sums[t].vectors[v] = Isa::dot(sums[t].vectors[v], operands[v], input);
          }
        }
      }
      weights += Source::kUnitBytes;
      column += kUnitColumns;
    } while (column < group_end);

    const ScaleKind plain_kind = format.header_bytes == 0 ? ScaleKind::kNone : ScaleKind::kFp32;
    const BandRow<Isa> scales =
        group_scales<Isa>(kStreaming ? format.scale_kind : plain_kind, header);
    // Hides that the totals stay put, or the compiler would work on a copy of them on the stack.
    if constexpr (!kResident) asm volatile("" : "+r"(totals));
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) {
      if constexpr (kZeroPoints) {
        subtract_zero_points<Isa>(sums[t], header + format.header_bytes - sizeof scales / 4,
                                  inputs[t] + group_start, group_end - group_start);
      }
#pragma GCC unroll 4
      for (int v = 0; v < Isa::kVectors; ++v) {
        auto& total = (kResident ? resident : totals)[t].vectors[v];
        total = Isa::fma(sums[t].vectors[v], scales.vectors[v], total);
      }
    }
  }
  if constexpr (kResident) {
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) copy_row(resident[t], totals[t]);
  }
  lookahead = ahead;
}

// Runs the tile of `tokens`, which is at most kMost.
template <typename Isa, typename Source, bool kZeroPoints, int kMost, typename... Args>
void multiply_tile_of(int tokens, Args&&... args) {
  if (tokens == kMost) {
    multiply_tile<Isa, Source, kMost, kZeroPoints>(args...);
  } else if constexpr (kMost > 1) {
    multiply_tile_of<Isa, Source, kZeroPoints, kMost - 1>(tokens, args...);
  }
}

// Writes a slab as a stream of plain operands with FP32 scales, and returns the slab's end.
template <typename Isa, Element kElement>
const std::uint8_t* decode_slab(const Stretch& slab, std::uint8_t* panel) {
  constexpr int kBandRows = Isa::kVectors * Isa::kLanes;
  const BandFormat format = *slab.format;
  const int end_column = slab.end_column;
  const std::uint8_t* weights = slab.weights;
  for (int column = slab.first_column; column < end_column;) {
    const BandRow<Isa> scales = group_scales<Isa>(format.scale_kind, weights);
#pragma GCC unroll 4
    for (int v = 0; v < Isa::kVectors; ++v, panel += 4 * Isa::kLanes)
      store(panel, scales.vectors[v]);
    weights += format.header_bytes;
    if (format.zero_points) {
      std::memcpy(panel, weights - kBandRows, kBandRows);
      panel += kBandRows;
    }
    const int group_end = run_end(format, column, format.group_columns, end_column);
    for (; column < group_end; column += kUnitColumns) {
      constexpr int kSteps = kUnitColumns / Isa::kStepColumns;
#pragma GCC unroll 4
      for (int v = 0; v < Isa::kVectors; ++v) {
        typename Isa::Operand operands[kSteps];
#pragma GCC unroll 8
        for (int step = 0; step < kSteps; ++step) {
          operands[step] = Packed<Isa, kElement>::operand(weights, step, v);
        }
#pragma GCC unroll 8
        for (int step = 0; step < kSteps; ++step) {
          store(panel + (step * Isa::kVectors + v) * 4 * Isa::kLanes, operands[step]);
        }
      }
      panel += Decoded<Isa>::kUnitBytes;
      weights += Packed<Isa, kElement>::kUnitBytes;
    }
  }
  return weights;
}

// Many tokens: each slab is decoded once, into the first-level cache, and serves every tile.
template <typename Isa, Element kElement, bool kZeroPoints>
void multiply_by_slabs(const BandTask& task, const std::uint8_t* weights, BandRow<Isa>* totals) {
  constexpr int kUnits = kSlabColumns / kUnitColumns;
  constexpr bool kAlreadyPlain = kElement == Element::kBf16 && Isa::kStepColumns == 2;
  // A group has at least two units, and its header is smaller than two rows.
  alignas(kCacheLine) std::uint8_t panel[kUnits * (Decoded<Isa>::kUnitBytes + sizeof *totals)];
  const BandFormat& format = task.format;
  BandFormat plain = format;
  if constexpr (!kAlreadyPlain) {
    plain.scale_kind = ScaleKind::kFp32;
    plain.header_bytes = Isa::kVectors * Isa::kLanes * (kZeroPoints ? 5 : 4);
  }
  const int most = format.group_columns <= 32 ? Isa::kShortGroupTokens : Isa::kTileTokens;
  const int tiles = (task.tokens + most - 1) / most;
  const int small_tile = task.tokens / tiles;
  const int large_tiles = task.tokens % tiles;
  const int slab_bytes = kUnits * Packed<Isa, kElement>::kUnitBytes +
                         kSlabColumns / format.group_columns * format.header_bytes;
  const int lines_per_unit = (slab_bytes - 1) / (kCacheLine * kUnits * tiles) + 1;

  for (int column = 0; column < format.columns;) {
    Stretch slab{&format, weights, column, run_end(format, column, kSlabColumns, format.columns)};
    if constexpr (kAlreadyPlain) {
      weights += (slab.end_column - column) / kUnitColumns * Decoded<Isa>::kUnitBytes;
    } else {
      weights = decode_slab<Isa, kElement>(slab, panel);
      slab.weights = panel;
    }
    slab.format = &plain;
    Lookahead lookahead{weights, lines_per_unit};
    for (int tile = 0, token = 0; tile < tiles; ++tile) {
      const int tokens = small_tile + (tile < large_tiles ? 1 : 0);
      multiply_tile_of<Isa, Decoded<Isa>, kZeroPoints, Isa::kTileTokens>(
          tokens, slab, task.inputs + token, totals + token, lookahead);
      token += tokens;
    }
    column = slab.end_column;
  }
}

template <typename Isa, Element kElement, bool kZeroPoints>
void multiply_band(const BandTask& task, const std::uint8_t* weights, BandRow<Isa>* totals) {
  if (task.tokens > Isa::kStreamTokens && !task.skips_panels) {
    return multiply_by_slabs<Isa, kElement, kZeroPoints>(task, weights, totals);
  }
  // Weights are decoded in registers. Any tile after the first finds the band in the cache.
  const Stretch band{&task.format, weights, 0, task.format.columns};
  const int tiles = (task.tokens + Isa::kStreamTokens - 1) / Isa::kStreamTokens;
  Lookahead unused{};
  for (int tile = 0, token = 0; tile < tiles; ++tile) {
    const int tokens = (task.tokens + tile) / tiles;
    multiply_tile_of<Isa, Packed<Isa, kElement>, kZeroPoints, Isa::kStreamTokens>(
        tokens, band, task.inputs + token, totals + token, unused);
    token += tokens;
  }
}

// The end of a band, which turns totals into projections.
template <typename Isa>
struct Footer {
  BandRow<Isa> multipliers;
  BandRow<Isa> bias;

  Footer(const BandFormat& format, const std::uint8_t* band_end)
      : multipliers(load<BandRow<Isa>>(band_end - sizeof bias * (format.bias ? 2 : 1))),
        bias(format.bias ? load<BandRow<Isa>>(band_end - sizeof bias) : BandRow<Isa>{}) {}

  [[nodiscard]] auto project(const BandRow<Isa>& totals, float input_scale, int v) const {
    return totals.vectors[v] * multipliers.vectors[v] * input_scale + bias.vectors[v];
  }
};

// Applies the activation and stores the band's outputs. With adapters, `totals` are projections.
template <typename Isa, ActivationKind kKind>
void finish_band(const BandTask& task, const std::uint8_t* band_end, const BandRow<Isa>* totals,
                 int first_output) {
  using Floats = typename Isa::Floats;
  constexpr bool kGated = is_gated(kKind);
  constexpr int kOutputVectors = Isa::kVectors / (kGated ? 2 : 1);
  const Footer<Isa> footer(task.format, band_end);
  const bool are_projected = task.adapters.tokens != nullptr;
  const ActivationParams params = task.params;
  for (int t = 0; t < task.tokens; ++t) {
    const auto projected = [&](int v) -> Floats {
      return are_projected ? totals[t].vectors[v]
                           : footer.project(totals[t], task.input_scales[t], v);
    };
    for (int v = 0; v < kOutputVectors; ++v) {
      const int output = first_output + v * Isa::kLanes;
      if (output >= task.end_output) break;
      const Reals<Isa> result = activate<kKind, Reals<Isa>>(
          projected(v), kGated ? projected(v + kOutputVectors) : Floats{}, params);
      const auto rounded = round_to_high_half<Isa>(result.lanes);
      if (task.feeds_gemm && Isa::kStepColumns == 1) {
        store(static_cast<float*>(task.outputs[t]) + output, rounded);
      } else {
        Isa::store_halves(static_cast<std::uint16_t*>(task.outputs[t]) + output, rounded >> 16);
      }
    }
  }
}

// Whether some format needs this kernel.
template <Element kElement, bool kZeroPoints>
constexpr bool kIsNeeded = !every_format([](const FormatInfo& info) {
  return element_of(info.format) != kElement || (kZeroPoints && !takes_zero_points(info.format));
});

// multiply(element, has zero points, weights, totals) gives the totals of one band.
template <typename Isa, typename Multiply>
void for_each_band(const BandTask& task, const Multiply& multiply) {
  const BandFormat& format = task.format;
  const int band_outputs = Isa::kVectors * Isa::kLanes / (task.gated ? 2 : 1);
  alignas(kCacheLine) BandRow<Isa> totals[kMaxTileTokens + kMatrixRows];
  const std::uint8_t* weights = task.weights;
  for (int output = task.first_output; output < task.end_output; output += band_outputs) {
    with_element(format.element, [&](auto element) {
      constexpr Element kElement = decltype(element)::value;
      if constexpr (kIsNeeded<kElement, true>) {
        if (format.zero_points) return multiply(element, std::true_type{}, weights, totals);
      }
      if constexpr (kIsNeeded<kElement, false>)
        multiply(element, std::false_type{}, weights, totals);
    });
    weights += format.band_bytes;
    if (task.adapters.tokens != nullptr) {
      const Footer<Isa> footer(format, weights);
      for (int t = 0; t < task.tokens; ++t) {
        for (int v = 0; v < Isa::kVectors; ++v)
          totals[t].vectors[v] = footer.project(totals[t], task.input_scales[t], v);
      }
      add_adapters<Isa>(task, output, totals);
    }
    with_activation(task.activation, [&](auto kind) {
      finish_band<Isa, decltype(kind)::value>(task, weights, totals, output);
    });
  }
}

template <typename Isa>
void run_bands(const BandTask& task) {
  for_each_band<Isa>(
      task, [&](auto element, auto zero_points, const std::uint8_t* weights, BandRow<Isa>* totals) {
        std::memset(totals, 0, task.tokens * sizeof *totals);
        multiply_band<Isa, element(), zero_points()>(task, weights, totals);
      });
}

template <typename Isa>
constexpr BandKernel kKernelFor = {
    {Isa::kLanes, Isa::kVectors, Isa::kStepColumns == 2}, run_bands<Isa>, multiply_rows<Isa>};

}  // namespace
}  // namespace moefuse::cpu
