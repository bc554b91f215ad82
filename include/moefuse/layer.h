// A Mixture-of-Experts layer: built once from its weights, then called any number of times.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moefuse/cache_stats.h"
#include "moefuse/options.h"
#include "moefuse/quantized.h"
#include "moefuse/router.h"
#include "moefuse/tactic.h"
#include "moefuse/tensor.h"

namespace moefuse {

inline constexpr int kMaxTopK = 32;
inline constexpr int kAdapterRankStep = 16;
inline constexpr int kMaxAdapterRank = 128;

// Each of these refuses an unknown name or value with a ValueError that lists the known ones.
std::string_view name_of(ActivationKind activation);
std::string_view name_of(GateUp order);
std::string_view name_of(Kernel kernel);
ActivationKind parse_activation(std::string_view name);
GateUp parse_gate_up(std::string_view name);
Kernel parse_kernel(std::string_view name);

// Whether layers run weights of `format` with `act_format`. The answer is the same for every back
// end, activation function and routing option.
bool is_supported(Format format, ActFormat act_format);

// Each constant is empty for its default, or has one value, or one for each stored expert.
struct Activation {
  ActivationKind kind = ActivationKind::kSwiglu;
  std::vector<float> alpha;  // swiglu, situ and powlu
  std::vector<float> beta;   // swiglu and situ
  std::vector<float> limit;  // swiglu, swiglu_step, situ, powlu and clamped_relu2
};

// Refuses constants that the activation does not have or cannot use.
void validate(const Activation& activation);

// The local routed experts, then the shared ones. What the layer borrows (MoE::borrows_weights)
// must outlive it, together with its scales and bias.
struct Weights {
  QuantizedView w1;     // [E, N, H]; or the gate rows [E, I, H], if `w1_up` is present.
  QuantizedView w1_up;  // [E, I, H], optional.
  QuantizedView w2;     // [E, H, I]
  TensorView w1_bias;   // [E, N] in BF16, FP16 or FP32, optional.
  TensorView w2_bias;   // [E, H], likewise.
  // The static multipliers that fp8_tensor and nvfp4 activations need. Other formats have none.
  std::optional<float> x_scale;
  std::optional<float> h_scale;
};

// One MLP of any width and format, which every token passes through beside its routed experts. Its
// tensors must outlive the layer while MoE::borrows_shared_weights(), and its gate always.
struct SharedExpert {
  Weights weights;         // As a layer's, without the first axis: w1 [N, H] and w2 [H, I].
  TensorView gate_weight;  // [1, H], optional: the result is multiplied by sigmoid(x * gate^T).

  // Unset, each is the layer's. For act_format that is kAuto if the weights do not run with it, or
  // if it is kAdaptive.
  std::optional<Activation> activation;
  std::optional<GateUp> gate_up;
  std::optional<ActFormat> act_format;
};

// Calls of at most `token_boundary` tokens put at most `chunk_size` rows of an expert in a tile.
struct ChunkEntry {
  std::int64_t token_boundary = 0;
  int chunk_size = 0;
};

// One of the tensors whose row e holds all that a layer knows of its expert e. A row means the same
// in every layer that is built alike, by this version and for the same back end. Do not store one.
struct ExpertTensor {
  std::string name;
  TensorView bytes;             // kUInt8 [stored experts, bytes of a row], aligned to 16.
  std::shared_ptr<void> owner;  // Keeps it alive. If empty, the caller does.
};

struct LayerOptions {
  Activation activation;
  GateUp gate_up = GateUp::kGateFirst;
  std::optional<Router> router;  // Its tensors must outlive the layer.

  std::optional<int> num_experts;  // Routed experts over all ranks.
  int expert_offset = 0;
  std::vector<std::int32_t> expert_map;  // Global id to local expert or -1; replaces the offset.
  int shared_experts = 0;
  bool weight_on_input = false;

  ActFormat act_format = ActFormat::kAuto;
  bool allow_requantize = false;    // A GPU may round four-bit weights to FP8 for kFp8Token.
  std::optional<int> slice_tokens;  // Unset keeps the workspace under 4 GB; 0 means one pass.
  std::vector<ChunkEntry> chunk_table;
  bool batch_invariant = false;

  std::string backend;  // One of backends(device). Empty: $MOEFUSE_BACKEND, else the default.
  Allocator allocate;   // Empty: the heap, or cudaMalloc.

  // Rows in all, if the weights are only the first experts. The others give NaN until packed.
  std::optional<int> capacity;
  std::vector<ExpertTensor> expert_tensors;  // The layer fills these, and allocates the rest.

  std::optional<SharedExpert> shared;

  // On a GPU: the routed experts stay in pinned host memory, and this many are cached on the GPU.
  // Weights are still given there, so bring a few at a time, with `capacity` and pack_experts().
  std::optional<int> resident_experts;
};

// LoRA adapters in BF16, aligned to 16. Adapter s adds w1_b[s, e] * w1_a[s, e] to expert e's W1,
// and likewise to its W2. Each matrix has its own rank, a multiple of kAdapterRankStep up to
// kMaxAdapterRank, and may be absent. Pad a lower rank with zeros, and fold any scale into B.
struct Adapters {
  TensorView w1_a;  // [adapters, stored experts, rank, H]
  TensorView w1_b;  // [adapters, stored experts, N, rank], with rows in the order of `gate_up`.
  TensorView w2_a;  // [adapters, stored experts, rank, I]
  TensorView w2_b;  // [adapters, stored experts, H, rank]
};

// One call's tensors. Leading dimensions count as rows: x is [..., H].
struct Call {
  QuantizedView x;  // BF16, FP16 or FP32 values, or what quantize_activations() made.

  // Logits [T, E] for the layer's router, or routes, or neither if the router has a weight. Hash
  // routing adds input_ids [T].
  TensorView logits;
  TensorView input_ids;
  Routes routes;

  TensorView out;        // [T, H] in x's dtype; for quantised x, in BF16, FP16 or FP32.
  TensorView workspace;  // kUInt8, of workspace_size() bytes. Its contents do not matter.
  Stream stream = nullptr;

  // With these two the last sum is left to the caller. A token has top_k + shared_experts slots,
  // and one more for a SharedExpert. `out` is BF16 [T * slots, H], and token t's result is the sum,
  // over its slots s whose row is not -1, of pair_weights[t, s] * out[pair_rows[t * slots + s]].
  TensorView pair_weights;  // FP32 [T, slots]
  TensorView pair_rows;     // int32 [T * slots]

  TensorView router_input;   // [T, K] for the router's weight, in place of x.
  bool routed_only = false;  // Leaves the SharedExpert out.

  // Each is optional, and needs MoE::set_adapters(). A SharedExpert has no slot in them.
  TensorView adapter_ids;  // int32 [T]: each token's adapter, or -1. x must not be quantised.
  TensorView w1_delta;     // BF16 [T, slots, N], added before the activation.
  TensorView h_out;        // BF16 [T * slots, I]: takes the local pairs' h, not yet quantised.
};

// Rows that come grouped by expert, as low-latency all-to-all transports deliver them.
struct BatchedCall {
  QuantizedView x;       // [local experts, capacity, H], in a form that Call::x takes.
  TensorView counts;     // int32 [local experts]: the first rows of each expert that are in use.
  TensorView out;        // BF16, of x's shape. Each row in use gets its expert's unweighted result.
  TensorView workspace;  // Of workspace_size(local experts * capacity, 1) bytes.
  Stream stream = nullptr;
  std::optional<int> expected_rows;  // A typical count, to plan for. Unset: capacity / 32.
};

// What a layer settled on when it was built.
struct LayerInfo {
  Device device;
  std::string backend;
  int hidden = 0;
  int intermediate = 0;
  int num_experts = 0;
  int local_experts = 0;  // Without the shared ones.
  int shared_experts = 0;
  Format w1_format = Format::kBf16;
  Format w2_format = Format::kBf16;
  ActFormat act_format = ActFormat::kBf16;  // Never kAuto.
  bool has_shared_expert = false;
  int resident_experts = 0;  // 0 without a cache.
};

struct PassPlan {
  int first_token = 0;
  int tokens = 0;
  Tactic tactic;
  bool tuned = false;  // The tactic comes from a measurement, not from the cost model.
  ActFormat act_format = ActFormat::kBf16;  // Of the routed experts. Never kAuto or kAdaptive.
};

struct Plan {
  int top_k = 0;
  int chunk_size = 0;  // 0 without a chunk table.
  std::size_t workspace_bytes = 0;
  std::vector<PassPlan> passes;
};

struct TuneOptions {
  std::optional<int> top_k;  // Unset: the router's, or without one each of 1, 2, 4, 6, 8, 10.
  bool skewed = false;       // Time with a few popular experts, not with even loads.
  Stream stream = nullptr;   // The stream in whose order the layer's allocator hands out memory.
  // Called before each measurement. If it throws, tuning stops and the results so far stay.
  std::function<void()> check_interrupt;
};

struct TuneResult {
  int tokens = 0;  // Of one pass.
  int top_k = 0;
  int chunk_size = 0;
  Tactic tactic;
  double microseconds = 0;
  double default_microseconds = 0;
  bool measured = false;  // False if the layer already had this result.
};

using Warn = std::function<void(const std::string& message)>;

// Wherever `top_k` is optional it defaults to the router's, or without one to kMaxTopK.
class MoE {
 public:
  // Runs where the weights are. Waits for `stream`, so the layer is then ready on every stream.
  explicit MoE(const Weights& weights, const LayerOptions& options = {}, Stream stream = nullptr);
  MoE(MoE&&) noexcept;
  MoE& operator=(MoE&&) noexcept;
  ~MoE();

  // Allocates nothing and, on a GPU, only enqueues. Threads may call it at once, each with its own
  // workspace.
  void run(const Call& call) const;

  // Likewise. Idle rows are neither read nor written. On a GPU, a count is clamped to the capacity.
  void run_batched(const BatchedCall& call) const;

  // Serves every call of at most `max_tokens` tokens and at most `top_k` routed slots.
  [[nodiscard]] std::size_t workspace_size(std::int64_t max_tokens,
                                           std::optional<int> top_k = {}) const;

  [[nodiscard]] Plan plan(std::int64_t tokens, std::optional<int> top_k = {}) const;

  [[nodiscard]] const LayerInfo& info() const;

  // Whether calls read the caller's W1 (gemm 1) or W2 (gemm 2) in place.
  [[nodiscard]] bool borrows_weights(int gemm) const;

  // The same for either matrix of the SharedExpert.
  [[nodiscard]] bool borrows_shared_weights() const;

  // Takes new weights of the same formats and shapes. No address changes, so captured graphs follow
  // them: borrowed tensors are overwritten. Unset static scales stay as they were. Waits for
  // `stream`; no call may be running on another.
  void load_weights(const Weights& weights, Stream stream = nullptr);

  // Rows may be copied, within a tensor or between layers, in stream order with the calls. Copy a
  // row in all the tensors. Captured graphs follow.
  [[nodiscard]] std::vector<ExpertTensor> expert_tensors() const;

  // The expert map, int32 [num_experts], which may be changed in the same way. Its `bytes` are
  // absent if the layer was built without one. On a GPU, an entry out of range counts as -1.
  [[nodiscard]] ExpertTensor expert_map() const;

  // Later calls read these tensors in place of those of the same names. The caller has moved the
  // rows, or will before the next call. No call may be running, and earlier graphs are void.
  void bind(std::span<const ExpertTensor> tensors);

  // For a layer with resident_experts, which refuses expert_tensors() and bind(). Waits for
  // `stream`.
  [[nodiscard]] CacheStats cache_stats(Stream stream = nullptr) const;

  // The formats, dtypes and shapes of `experts` experts, with null `data` pointers.
  [[nodiscard]] Weights expert_layout(int experts = 1) const;

  // Fills the rows from `first_row` with weights of expert_layout(). Without `activation`, each row
  // gets the constants that it was built with. Waits for `stream`, as load_weights() does.
  void pack_experts(int first_row, const Weights& weights,
                    const std::optional<Activation>& activation = {}, Stream stream = nullptr);

  // Writes exactly the codes, scales and biases that went into those rows, or throws
  // UnsupportedError if packing did not keep them. Waits for `stream`.
  void unpack_experts(int first_row, const Weights& out, Stream stream = nullptr) const;

  // expert_layout(), load_weights() and unpack_experts() for the SharedExpert, as a stack of one.
  [[nodiscard]] Weights shared_layout() const;
  void load_shared(const Weights& weights, Stream stream = nullptr);
  void unpack_shared(const Weights& out, Stream stream = nullptr) const;

  // Later calls may name these adapters, whose tensors they read in place, so captured graphs
  // follow what is copied into them. Adapters{} allows only w1_delta and h_out, and nullopt none of
  // it. workspace_size() grows for calls that use them. No call may be running, and earlier graphs
  // keep the earlier tensors. Whoever moves an expert's rows must move its adapters too.
  void set_adapters(const std::optional<Adapters>& adapters);

  // The candidates for a call's first pass, the cost model's choice first.
  [[nodiscard]] std::vector<Tactic> tactics(std::int64_t tokens,
                                            std::optional<int> top_k = {}) const;

  // Later calls use this tactic, and are refused if it is not a candidate for each of their passes.
  void force_tactic(std::optional<Tactic> tactic);

  // Times the candidates at each token count that has no result yet, and keeps the best. A result
  // also serves smaller passes, down to half its size, for which the cost model chose alike.
  std::vector<TuneResult> tune(std::span<const int> token_counts, const TuneOptions& options = {});

  // Adopts the file's results for this kind of layer and returns their number. One whose tactic no
  // longer exists is left out, with a message to `warn`, or else to stderr. Throws
  // std::system_error if the file cannot be read, and ValueError if it is damaged or from another
  // model of device.
  int load_tuning(const std::filesystem::path& path);
  int load_tuning(const std::filesystem::path& path, const Warn& warn);

  // Adds this layer's results to the file, atomically. Processes may save to one file at once.
  void save_tuning(const std::filesystem::path& path) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace moefuse
