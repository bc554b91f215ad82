// One set of experts in one pass: its workspace, and the kernels that bring each GEMM's input into
// the form that the family asks for.
//
//   [sort]  [stage x]  [spread x]  GEMM1  [stage h]  GEMM2
#pragma once

#include "cuda/planner.h"

namespace moefuse::cuda {

// Rows that a GEMM reads: BF16, or E4M3 codes and their scales.
struct Operand {
  std::uint8_t* rows = nullptr;
  float* scales = nullptr;
};

struct Workspace {
  unsigned* tickets = nullptr;
  int* local_pairs = nullptr;
  int* block_counts = nullptr;
  FamilyScratch family;
  TileList tiles;
  Operand x;
  std::uint8_t* h_values = nullptr;  // BF16.
  Operand h;                         // The same rows, unless GEMM2 reads FP8.
  std::uint8_t* y = nullptr;         // Until GEMM2, the spread rows of x and their scales.
};

Workspace lay_out(Arena& arena, const Problem& problem, const Planner& planner, std::int64_t tokens,
                  int top_k);

// What surrounds a chain.
struct Setting {
  bool follows_logits = false;  // Whose kernel has waited for x.
  bool is_wave = false;  // It has some of a pass's experts, and leaves the others' results alone.
  const int* cached_rows = nullptr;  // As in Gemm, with the weights of both GEMMs on the host.
  const GemmWeights* host_weights = nullptr;
  unsigned* lock = nullptr;  // As in Combine.
};

class Chain {
 public:
  // `static_scales` are those of x and h, on the device. Enqueues nothing.
  Chain(const Problem& problem, const Planner& planner, const float* static_scales,
        const Pass& pass, const Queue& queue, const Setting& setting);

  [[nodiscard]] const Pass& pass() const { return pass_; }
  [[nodiscard]] const Queue& queue() const { return queue_; }
  [[nodiscard]] const Setting& setting() const { return setting_; }
  [[nodiscard]] const Forms& forms() const { return forms_; }
  [[nodiscard]] std::byte* workspace_end() const { return workspace_end_; }

  // Each pair's row in the sort's order, if anything but the GEMMs needs that, and otherwise null.
  [[nodiscard]] int* places() const;

  // Whether GEMM1 reads the caller's BF16 rows, with no kernel before it.
  [[nodiscard]] bool takes_x_as_it_is() const;

  // Each enqueues what must precede that GEMM, and describes its launch.
  Launch gemm1();
  Launch gemm2();

  [[nodiscard]] Combine last_sum() const;

 private:
  [[nodiscard]] bool reads_fp8(int which) const;
  [[nodiscard]] bool stages_x_early() const;
  [[nodiscard]] int likely_bytes() const;
  void take_weights(int which);
  [[nodiscard]] const float* static_scale(int which) const;
  [[nodiscard]] GemmInput staged_input(int which, const Operand& operand,
                                       const float* tensor_scale) const;
  [[nodiscard]] GemmInput unquantized_input(int which, const std::uint8_t* rows) const;
  [[nodiscard]] GemmInput input_of_gemm1() const;
  [[nodiscard]] bool stages_h() const;
  [[nodiscard]] GemmInput input_of_gemm2() const;
  void sort();
  void spread();

  const Problem& problem_;
  const LayerSpec& spec_;
  const float* static_scales_;
  const Pass& pass_;
  Queue queue_;
  Setting setting_;
  PassShape shape_;
  const Family& family_;
  Forms forms_;
  Workspace space_;
  std::byte* workspace_end_;
  Gemm gemm_;
};

}  // namespace moefuse::cuda
