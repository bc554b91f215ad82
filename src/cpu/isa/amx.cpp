// AMX. One instruction multiplies 32 columns of up to 16 tokens by those of one vector's rows.
//
// Every token takes the same steps of 32 columns, in the tiles or in an exact imitation of them,
// and its FP32 sums leave and enter the tiles unchanged. So its bits are its own.
#include <optional>

#include "cpu/isa/amx_decoder.h"
#include "cpu/isa/amx_imitation.h"

namespace moefuse::cpu {
namespace {

// GCC's intrinsics do not say which memory they read.
inline void publish(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

// Configures the tiles. Tiles 0 to 3 hold the sums of the four vectors, 4 the inputs, and 5 to 7
// weights.
class TileScope {
 public:
  explicit TileScope(int tokens) {
    Config config{.palette = 1};
    for (int tile = 0; tile < 8; ++tile) {
      config.row_bytes[tile] = kLineBytes;
      config.rows[tile] = tile < 5 ? tokens : kStepColumns / 2;
    }
    publish(&callers_);
    _tile_storeconfig(&callers_);
    publish(&config);
    _tile_loadconfig(&config);
    publish(&callers_);
  }

  // Another library may count on its configuration. Where there was none, this frees the tiles.
  ~TileScope() {
    _tile_loadconfig(&callers_);
    publish(&callers_);
  }

  TileScope(const TileScope&) = delete;
  TileScope& operator=(const TileScope&) = delete;

 private:
  struct alignas(kCacheLine) Config {
    std::uint8_t palette;
    std::uint8_t reserved[15];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
  };

  Config callers_{};
};

// A task's tokens, in equal groups that each fill the tiles. The last may reach past the end.
struct Groups {
  int count;
  int tokens;

  explicit Groups(int all) : count((all - 1) / kMatrixRows + 1), tokens((all - 1) / count + 1) {}
};

inline void clear_sums() {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

inline void load_sums(const BandRow<Amx>* rows) {
  _tile_loadd(0, &rows->vectors[0], kPairBytes);
  _tile_loadd(1, &rows->vectors[1], kPairBytes);
  _tile_loadd(2, &rows->vectors[2], kPairBytes);
  _tile_loadd(3, &rows->vectors[3], kPairBytes);
}

inline void store_sums(BandRow<Amx>* rows) {
  _tile_stored(0, &rows->vectors[0], kPairBytes);
  _tile_stored(1, &rows->vectors[1], kPairBytes);
  _tile_stored(2, &rows->vectors[2], kPairBytes);
  _tile_stored(3, &rows->vectors[3], kPairBytes);
}

// The operands of one step, whose vectors are multiplied in order.
struct Step {
  const std::uint8_t* lines;
  const std::uint8_t* inputs;
  std::int64_t input_stride;

  [[gnu::always_inline]] void multiply(int vector) const {
    publish(lines);
    if (vector == 0) {
      _tile_loadd(4, inputs, input_stride);
      _tile_loadd(5, lines, kPairBytes);
      _tile_dpbf16ps(0, 4, 5);
    } else if (vector == 1) {
      _tile_loadd(6, lines + kLineBytes, kPairBytes);
      _tile_dpbf16ps(1, 4, 6);
    } else if (vector == 2) {
      _tile_loadd(7, lines + 2 * kLineBytes, kPairBytes);
      _tile_dpbf16ps(2, 4, 7);
    } else {
      _tile_loadd(6, lines + 3 * kLineBytes, kPairBytes);
      _tile_dpbf16ps(3, 4, 6);
    }
    publish(lines);
  }

  [[gnu::always_inline]] void multiply() const {
#pragma GCC unroll 4
    for (int v = 0; v < Amx::kVectors; ++v) multiply(v);
  }
};

inline int steps_of(const BandFormat& format) { return (format.columns - 1) / kStepColumns + 1; }

// One group of tokens, whose sums stay in the tiles. Prefetches, decoding and the multiplication of
// the step before are finely mixed, so that memory and both kinds of unit stay busy.
template <Element kElement, bool kZeroPoints>
[[gnu::noinline, gnu::flatten]] void stream_band(const BandTask& task, const std::uint8_t* band,
                                                 BandRow<Amx>* totals) {
  constexpr int kVectorBytes = kStepColumns * Amx::kLanes * bits_per_element(kElement) / 8;
  // Beyond the codes, a step may have scales: about two lines at most.
  constexpr int kHeaderBytes = kElement == Element::kBf16 ? 0 : 2 * kCacheLine;
  alignas(kCacheLine) std::uint8_t panels[2][kStepBytes];
  Decoder<kElement, kZeroPoints> decoder(task.format, band);
  Step step{nullptr, static_cast<const std::uint8_t*>(task.inputs[0]), task.input_stride};
  clear_sums();
  for (int index = 0, steps = steps_of(task.format); index < steps; ++index) {
    const std::uint8_t* ahead = decoder.next() + kPrefetchBytes;
    prefetch<kHeaderBytes>(ahead + Amx::kVectors * kVectorBytes);
    step.lines = decoder.decode_step(
        panels[index % 2], [&](int v) __attribute__((always_inline)) {
          prefetch<kVectorBytes>(ahead + v * kVectorBytes);
          if (index > 0) step.multiply(v);
        });
    if (index > 0) step.inputs += kLineBytes;
  }
  step.multiply();
  store_sums(totals);
}

// Asks memory for later weights in even portions, so that it never rests while the core works.
struct Prefetcher {
  const std::uint8_t* next;
  const std::uint8_t* end;
  int portion;

  [[gnu::always_inline]] void advance() {
    const std::uint8_t* stop = next + portion < end ? next + portion : end;
    for (; next < stop; next += kCacheLine) __builtin_prefetch(next, 0, 2);
  }
};

// More groups: each slab is decoded once, into the first-level cache, and serves them all.
template <Element kElement, bool kZeroPoints>
[[gnu::noinline, gnu::flatten]] void multiply_by_panels(const BandTask& task,
                                                        const std::uint8_t* band,
                                                        BandRow<Amx>* totals) {
  constexpr int kSlabSteps = 8;  // 32 KB of the 48.
  alignas(kCacheLine) std::uint8_t panel[kSlabSteps * kStepBytes];
  const std::uint8_t* lines[kSlabSteps];
  Decoder<kElement, kZeroPoints> decoder(task.format, band);
  const Groups groups(task.tokens);
  const int all_steps = steps_of(task.format);
  const int step_bytes = (task.format.band_bytes - 1) / all_steps + 1;
  constexpr bool kDecodes = kElement != Element::kBf16;
  Prefetcher prefetcher{band + kSlabSteps * step_bytes, nullptr,
                        (step_bytes - 1) / (groups.count + kDecodes) + 1};
  for (int first = 0; first < all_steps; first += kSlabSteps) {
    const int steps = all_steps - first < kSlabSteps ? all_steps - first : kSlabSteps;
    prefetcher.end = band + std::int64_t{first + steps + kSlabSteps} * step_bytes;
    for (int step = 0; step < steps; ++step) {
      if (kDecodes) prefetcher.advance();
      lines[step] = decoder.decode_step(panel + step * kStepBytes, [](int /*vector*/) {});
    }
    for (int token = 0; token < task.tokens; token += groups.tokens) {
      const auto* inputs =
          static_cast<const std::uint8_t*>(task.inputs[token]) + first * kLineBytes;
      first == 0 ? clear_sums() : load_sums(totals + token);
      for (int step = 0; step < steps; ++step) {
        prefetcher.advance();
        Step{lines[step], inputs + step * kLineBytes, task.input_stride}.multiply();
      }
      store_sums(totals + token);
    }
  }
}

void run_in_tiles(const BandTask& task) {
  std::optional<TileScope> scope;
  for_each_band<Amx>(
      task, [&](auto element, auto zero_points, const std::uint8_t* band, BandRow<Amx>* totals) {
        if (imitate_tiles<element(), zero_points()>(task, band, totals)) return;
        if (!scope) scope.emplace(Groups(task.tokens).tokens);
        if (task.tokens > kMatrixRows)
          return multiply_by_panels<element(), zero_points()>(task, band, totals);
        stream_band<element(), zero_points()>(task, band, totals);
      });
}

}  // namespace

const BandKernel kAmxKernel = {
    {Amx::kLanes, Amx::kVectors, true, true}, run_in_tiles, multiply_rows<Amx>};

}  // namespace moefuse::cpu
