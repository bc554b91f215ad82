// The interface between the layer and the code that computes it. Everything that crosses it has
// been validated, and every pointer is on the layer's device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/row_cache.h"
#include "formats/activation.h"
#include "formats/adapters.h"
#include "formats/batches.h"
#include "formats/logits.h"
#include "formats/matrix.h"
#include "formats/route_table.h"
#include "formats/routing.h"
#include "formats/shared_rows.h"
#include "moefuse/options.h"
#include "moefuse/tactic.h"
#include "moefuse/tensor.h"

namespace moefuse {

// The GPU's sort keeps two counts for each in 32 KB.
inline constexpr int kMaxStoredExperts = 4096;

// What is fixed for a layer's life.
struct LayerSpec {
  Device device;
  int hidden = 0;
  int intermediate = 0;
  int num_experts = 0;     // Routed experts over all ranks.
  int routed_experts = 0;  // Routed experts held here.
  int shared_experts = 0;
  ActivationKind activation = ActivationKind::kSwiglu;
  ActFormat act_format = ActFormat::kBf16;  // Never kAuto, and kAdaptive only in the layer's own.
  bool is_adaptive = false;  // Its rows serve kBf16 and kFp8Token alike: see adaptive.h.
  int least_fp8_rows = 0;
  bool allow_requantize = false;
  bool weight_on_input = false;
  bool batch_invariant = false;
  Allocator allocate;
  int resident_experts = 0;  // Not 0: the rows are in host memory, and a RowCache has this many.

  [[nodiscard]] int stored_experts() const { return routed_experts + shared_experts; }
};

// The weights of one GEMM: gate and up, or one projection twice.
struct GemmSource {
  std::string_view name;
  bool gated;
  const Projection& first;
  const Projection& second;
};

// Gate and up have the same format and group size. Without gating, W1 is `gate` and `up` is empty.
struct ExpertWeights {
  Projection gate;
  Projection up;
  Projection down;
  // The static multipliers of fp8_tensor and nvfp4 activations; otherwise 1.
  float x_scale = 1.0F;
  float h_scale = 1.0F;

  // GEMM1 (`which` is 0) or GEMM2.
  [[nodiscard]] GemmSource gemm(int which) const {
    if (which == 1) return {"w2", false, down, down};
    const bool gated = up.weights.rows > 0;
    return {"w1", gated, gate, gated ? up : gate};
  }
};

// One of a back end's own tensors, [stored experts, row_bytes].
struct RowShape {
  std::string name;
  std::size_t row_bytes = 0;
};

// Where the rows of all stored experts are. Aligned to 16.
struct Binding {
  ExpertWeights in_place;           // Good for the matrices that the back end borrows.
  std::span<std::byte* const> own;  // In the order of own_rows().
  const ActivationParams* activation_params = nullptr;

  // With a cache, these rows are only packed and unpacked, and passes read the resident ones.
  RowCache* cache = nullptr;
  const Binding* resident = nullptr;
};

struct PassShape {
  int tokens = 0;
  int top_k = 0;          // Without the shared experts, so 0 for a SharedExpert's back end.
  int chunk_size = 0;     // Cap on Tactic::tile_tokens, or 0 for none.
  int expected_rows = 0;  // Of each expert, if the pass is batched: most tokens are then idle.
};

class Backend;
struct Pass;

// A SharedExpert's part of a pass. Its back end has one expert, and is of the layer's kind.
struct SharedPass {
  const Backend* backend = nullptr;  // Null: the pass has no such part.
  LogitsJob gate;
  SharedRows results;  // A back end that finalizes need not write them.
  std::byte* workspace = nullptr;

  // The same as a pass of its own back end, with that one's default tactic unless one is given.
  [[nodiscard]] Pass pass(const Pass& layer, const Tactic* tactic = nullptr) const;
};

// One slice of a call: at least one token, and fewer than 2^31 pairs.
struct Pass {
  // BF16, FP16 or FP32 values, or codes and scales in the layer's activation format.
  Matrix x;
  RouteTable routes;
  Tactic tactic;

  // With finalize: [tokens, hidden] in BF16, FP16 or FP32. Otherwise BF16 [pairs, hidden], where
  // row p receives pair p's unweighted result if its expert is local and is left alone if not.
  void* out = nullptr;
  DType out_dtype = DType::kBFloat16;
  bool finalize = true;

  std::byte* workspace = nullptr;  // Aligned to 256. Its contents on entry are arbitrary.
  Stream stream = nullptr;

  // These two come first, unless they are empty. The second writes what `routes` points to.
  LogitsJob logits;
  RoutingJob routing;
  SharedPass shared;

  AdapterJob adapters;
  Batches batches;  // In place of `routing`.

  [[nodiscard]] PassShape shape() const { return {x.rows, routes.top_k, 0, batches.expected_rows}; }
};

class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;

  // Throws if the values are beyond this back end. Changes nothing.
  virtual void check_weights(int /*first_row*/, const ExpertWeights& /*weights*/,
                             Stream /*stream*/) const {}

  // Whether calls read W1 (gemm 1) or W2 (gemm 2) in place, in the caller's layout.
  [[nodiscard]] virtual bool borrows_weights(int gemm) const = 0;

  // Its packed copies and tables. A row depends on one expert alone, and its layout on no value.
  [[nodiscard]] virtual std::vector<RowShape> own_rows() const = 0;

  // Before anything is packed, and whenever the rows have moved. Reads none of them.
  virtual void bind(const Binding& rows) = 0;

  // Fills its own rows from `first_row` on, and takes the static scales.
  virtual void pack(int first_row, const ExpertWeights& weights, Stream stream) = 0;

  // For the matrices that it does not borrow, writes the codes, and the scales and zero points of
  // groups within a row. Throws, having written nothing, if they would not be those that went in.
  virtual void unpack(int first_row, const ExpertWeights& out, Stream stream) const = 0;

  // Serves every tactic, and never shrinks as tokens or top_k grow.
  [[nodiscard]] virtual std::size_t workspace_size(int tokens, int top_k) const = 0;

  // What a pass needs beyond that, in the same workspace, if its AdapterJob is present. Only the
  // job's counts and ranks are read.
  [[nodiscard]] virtual std::size_t adapter_workspace_size(int /*tokens*/, int /*top_k*/,
                                                           const AdapterJob& /*job*/) const {
    return 0;
  }

  // The tactics worth timing for the shape, the cost model's choice first.
  [[nodiscard]] virtual std::vector<Tactic> tactics(const PassShape& shape) const = 0;

  // The first of tactics(), cheaply and without allocating.
  [[nodiscard]] virtual Tactic default_tactic(const PassShape& shape) const = 0;

  // Allocates nothing and, on a GPU, only enqueues. Safe to call from several threads at once.
  virtual void run(const Pass& pass) const = 0;
};

inline Pass SharedPass::pass(const Pass& layer, const Tactic* tactic) const {
  return {.x = layer.x,
          .routes = {.num_experts = 1, .shared_experts = 1},
          .tactic = tactic != nullptr ? *tactic : backend->default_tactic({layer.x.rows, 0}),
          .out = results.rows,
          .finalize = false,
          .workspace = workspace,
          .stream = layer.stream};
}

}  // namespace moefuse
