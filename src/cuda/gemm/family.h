// What a family of GEMM kernels answers for itself, so that the back end only chains. Everything
// but prepare() and launch() is plain host code, which is tested without a GPU.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "backend/arena.h"
#include "backend/backend.h"
#include "cuda/gemm/gemm.h"
#include "cuda/rows/combine.h"
#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda {

// A layer's two GEMMs, on its GPU.
struct Problem {
  LayerSpec spec;
  std::array<GemmWeights, 2> gemms;
  GpuLimits limits;

  // A SharedExpert.
  [[nodiscard]] bool is_dense() const { return spec.routed_experts == 0; }

  [[nodiscard]] bool has_all_experts() const { return spec.routed_experts >= spec.num_experts; }

  // The mean of an expert's rows. Their standard deviation is about its root.
  [[nodiscard]] double load(const PassShape& shape) const {
    if (is_dense()) return shape.tokens;
    if (shape.expected_rows > 0) return shape.expected_rows;
    return static_cast<double>(shape.tokens) * shape.top_k / spec.num_experts;
  }

  [[nodiscard]] int pairs(const PassShape& shape) const {
    return shape.tokens * (shape.top_k + spec.shared_experts);
  }

  // The bytes of weights that a pass reads, each counted once for every 16 of its rows.
  [[nodiscard]] double effort(const PassShape& shape) const {
    return static_cast<double>(expected_tiles(shape, 16)) *
           (expert_bytes(gemms[0]) + expert_bytes(gemms[1]));
  }

  // How many tiles a pass has if routing is uniform. At least one.
  [[nodiscard]] int expected_tiles(const PassShape& shape, int tile_tokens) const;
};

// Who sorts a pass.
enum class Sorter : std::uint8_t { kNobody, kEveryBlock, kKernel };

// The forms in which a tactic takes its input and gives its output.
struct Forms {
  Sorter sorter = Sorter::kKernel;
  bool sorted_x = false;            // x is first copied into the sort's order.
  bool sorted_h = false;            // h lies in the sort's order, and not by pair.
  std::array<bool, 2> quantizes{};  // That GEMM takes BF16 rows, and quantises them as it loads.
  GemmOutput::Kind h_kind = GemmOutput::Kind::kBf16;
  bool is_dealt = false;    // Blocks have their work from the start, so a late one delays the end.
  bool overlaps = false;    // GEMM2 follows TileList::progress, unless a kernel comes between.
  bool combines = false;    // GEMM2 can do the last sum.
  bool reads_host = false;  // It reads an expert once, and can do so from host memory.
};

class Family;

// One launch. What a family has not offered to do is null.
struct Launch {
  const Family& family;
  int which;  // 0 for GEMM1, 1 for GEMM2.
  const Gemm& gemm;
  PassShape shape;
  Tactic tactic;
  const Launch* shared = nullptr;  // The SharedExpert's, by the same kind of family.
  const Combine* combine = nullptr;
  double gpu_share = 1;     // With Forms::is_dealt: the part of the GPU that it may fill.
  bool x_is_ready = false;  // Even while the predecessor runs.
};

// The arrays that only some families need.
struct FamilyScratch {
  int* places = nullptr;  // The sorted row of each pair.

  // No pass needs both.
  [[nodiscard]] unsigned* progress() const { return reinterpret_cast<unsigned*>(places); }
};

class Family {
 public:
  explicit Family(const Problem& problem) : problem_(problem) {}
  virtual ~Family() = default;

  [[nodiscard]] virtual Kernel kernel() const = 0;

  // A rough time, in which 1 is the time to stream the weights. The least wins a pass, and the
  // later family a tie.
  [[nodiscard]] virtual double cost(const PassShape& shape) const = 0;

  // Its best guess, cheaply and without allocating. In a batch-invariant layer, all its tactics
  // must add in one order.
  [[nodiscard]] virtual Tactic choose(const PassShape& shape) const = 0;

  // Those worth timing beside the planner's choice, which may be another family's.
  [[nodiscard]] virtual std::vector<Tactic> tactics(const PassShape& shape,
                                                    const Tactic& chosen) const = 0;

  [[nodiscard]] virtual Forms forms(const PassShape& shape, const Tactic& tactic) const = 0;

  // Whether its launches can run a SharedExpert too.
  [[nodiscard]] virtual bool takes_shared(const PassShape& /*shape*/, const Tactic& /*tactic*/,
                                          const Problem& /*shared*/) const {
    return false;
  }

  // Takes its share of the workspace, for any of its tactics.
  virtual void reserve(Arena& /*arena*/, std::int64_t /*pairs*/, FamilyScratch& /*scratch*/) const {
  }

  // Before the first launch, and whenever the weights have moved.
  virtual void prepare() = 0;

  virtual void launch(const Launch& step, const Queue& queue) const = 0;

 protected:
  [[nodiscard]] static int capped(const PassShape& shape, int tile_tokens) {
    return shape.chunk_size > 0 ? std::min(tile_tokens, shape.chunk_size) : tile_tokens;
  }

  const Problem& problem_;
};

}  // namespace moefuse::cuda
