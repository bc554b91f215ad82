// The GPU planner, the kernels' geometry and the tile list, without a GPU.
#include "cuda/planner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "cuda/gemm/gemv/geometry.h"
#include "cuda/gemm/mma/geometry.h"
#include "cuda/gemm/wgmma/geometry.h"

namespace moefuse::cuda {
namespace {

constexpr GpuLimits kH100{132, 232448, 233472};
constexpr GpuLimits kH20{78, 232448, 233472};
constexpr GpuLimits kA100{108, 166912, 167936};
constexpr GpuLimits kAda{128, 101376, 102400};

GemmWeights weights_of(PolicyId policy, int features, int depth, bool gated) {
  GemmWeights weights{.policy = policy, .gated = gated, .features = features, .depth = depth};
  weights.layout = {DType::kFloat32, true, true};  // The largest that int4 can have.
  with_policy(policy, [&]<typename Policy>(Policy) {
    if constexpr (Packed<Policy>) weights.chunk_bytes = chunk_bytes<Policy>(weights.layout);
  });
  return weights;
}

struct Planned {
  Planned(Problem given, bool hopper) : problem(std::move(given)), planner(problem, hopper) {}

  [[nodiscard]] Tactic choose(const PassShape& shape) const { return planner.choose(shape); }
  [[nodiscard]] std::vector<Tactic> candidates(const PassShape& shape) const {
    return planner.candidates(shape);
  }
  [[nodiscard]] Forms forms(int tokens, int top_k, const Tactic& tactic) const {
    return planner.family_of(tactic).forms({tokens, top_k}, tactic);
  }

  Problem problem;
  Planner planner;
};

struct Layer {
  PolicyId policy;
  int hidden;
  int intermediate;
  int experts;
  bool batch_invariant = false;

  [[nodiscard]] GemmWeights gemm(int which) const {
    return which == 0 ? weights_of(policy, intermediate, hidden, true)
                      : weights_of(policy, hidden, intermediate, false);
  }
  [[nodiscard]] ActFormat act_format() const {
    if (!has_fp8_operands(policy)) return ActFormat::kBf16;
    if (is_packed(policy)) return ActFormat::kFp8Token;
    return policy == PolicyId::kFp8Rows ? ActFormat::kFp8Tensor : ActFormat::kFp8Block;
  }
  [[nodiscard]] Planned planner(const GpuLimits& limits, bool has_wgmma) const {
    const LayerSpec spec{.num_experts = experts,
                         .routed_experts = experts,
                         .act_format = act_format(),
                         .batch_invariant = batch_invariant};
    return {{spec, {gemm(0), gemm(1)}, limits}, has_wgmma};
  }
};

void expect_launchable(const Layer& layer, const PassShape& shape, const Tactic& tactic,
                       const GpuLimits& limits) {
  const int tokens = shape.tokens;
  for (int which = 0; which < 2; ++which) {
    const GemmWeights weights = layer.gemm(which);
    if (tactic.kernel == Kernel::kWgmma) {
      Gemm gemm{.weights = weights};
      gemm.tiles.tile_tokens = tactic.tile_tokens;
      gemm.output.sorted = which == 0;
      gemm.input.sorted = which == 1;
      const wgmma::Geometry geometry = wgmma::geometry_of(gemm, tokens, limits);
      EXPECT_GE(geometry.stages, std::clamp(geometry.steps, 2, 3));
      EXPECT_TRUE(geometry.stages >= 4 || geometry.keeps_input || geometry.defers_stores ||
                  geometry.input_bytes > wgmma::kMaxTileTokens * wgmma::kStepBytes);
      EXPECT_TRUE(!geometry.keeps_input || geometry.stages % geometry.steps == 0);
      EXPECT_LE(geometry.shared_bytes, limits.shared_bytes_for(geometry.resident));
      EXPECT_LE(tactic.tile_tokens, geometry.cluster * wgmma::max_tile_tokens(weights));
      EXPECT_TRUE(geometry.cluster == 1 || !is_packed(layer.policy));
      EXPECT_GE(geometry.parts * geometry.run, geometry.bands);
      EXPECT_LT((geometry.parts - 1) * geometry.run, geometry.bands);
    } else if (tactic.kernel == Kernel::kGemv) {
      gemv::Work work{.cluster = which == 0 ? 1 : tactic.gemm2_split, .is_gemm2 = which == 1};
      gemv::plan_work(work, weights, nullptr, shape.top_k, limits);
      const gemv::Job& job = work.jobs[0];
      EXPECT_EQ(tokens, 1);
      EXPECT_LE(work.blocks, limits.multiprocessors);
      EXPECT_GE(job.stages, 1);
      EXPECT_LE(job.ring_offset + job.stages * job.stage_bytes, work.shared_bytes);
      EXPECT_LE(work.shared_bytes, limits.shared_bytes_per_block);
    } else {
      const bool quantizes =
          mma::quantizes_input(weights, layer.act_format(), tokens, tactic.tile_tokens);
      const mma::Geometry geometry =
          mma::geometry_of(weights, quantizes, tactic.tile_tokens,
                           which == 0 ? tactic.gemm1_split : tactic.gemm2_split, limits);
      EXPECT_GE(geometry.stages, 2);
      EXPECT_LE(mma::kTaskTableBytes + geometry.ring_bytes, limits.shared_bytes_per_block);
      EXPECT_LE(tactic.tile_tokens, mma::max_tile_tokens(layer.policy));
    }
  }
}

TEST(GpuPlanner, EveryCandidateFitsTheGpuAndTheChunkSize) {
  std::mt19937 random(7);
  const auto up_to = [&](int most) { return static_cast<int>(1 + random() % most); };
  for (int trial = 0; trial < 3000; ++trial) {
    const auto policy =
        static_cast<PolicyId>(up_to(static_cast<int>(PolicyId::kAdaptiveMxfp4ToFp8) + 1) - 1);
    const Layer layer{policy, 16 * up_to(512), 16 * up_to(1024), up_to(2048)};
    const GpuLimits limits = std::array{kH100, kH20, kA100, kAda}.at(trial % 4);
    const bool has_wgmma = trial % 4 < 2;
    const PassShape shape{up_to(1 << up_to(16)), up_to(32), trial % 3 == 0 ? up_to(400) : 0};
    const Planned planner = layer.planner(limits, has_wgmma);
    const std::vector<Tactic> tactics = planner.candidates(shape);
    ASSERT_EQ(tactics.front(), planner.choose(shape));
    for (const Tactic& tactic : tactics) {
      EXPECT_TRUE(has_wgmma || tactic.kernel == Kernel::kMma);
      EXPECT_GE(tactic.tile_tokens, 1);
      EXPECT_TRUE(shape.chunk_size == 0 || tactic.tile_tokens <= shape.chunk_size);
      expect_launchable(layer, shape, tactic, limits);
    }
  }
}

TEST(GpuPlanner, OneTokenSplitsLongDotProductsToFillTheGpu) {
  const Tactic tactic =
      Layer{PolicyId::kMxfp4, 7168, 256, 256}.planner(kH100, false).choose({1, 8});
  EXPECT_EQ(tactic, (Tactic{Kernel::kMma, 1, 8, 1}));
}

TEST(GpuPlanner, GemvTakesOneTokenOfSmallExpertsThatAreAllHere) {
  const Layer small{PolicyId::kFp8BlockRows, 7168, 256, 256};
  EXPECT_EQ(small.planner(kH100, true).choose({1, 8}), (Tactic{Kernel::kGemv, 1, 1, 2}));
  EXPECT_EQ(small.planner(kH100, true).choose({2, 8}).kernel, Kernel::kMma);
  Planned rank = small.planner(kH100, true);
  rank.problem.spec.routed_experts = 32;
  EXPECT_EQ(rank.choose({1, 8}).kernel, Kernel::kMma);
  const Layer large{PolicyId::kFp8Rows, 4096, 14336, 8};
  EXPECT_EQ(large.planner(kH100, true).choose({1, 2}).kernel, Kernel::kMma);
}

TEST(GpuPlanner, TheKernelFollowsTheLoadOfAnExpertAndNotTheBatch) {
  const auto kernel = [](int experts, int top_k) {
    return Layer{PolicyId::kBf16Rows, 4096, 2048, experts}
        .planner(kH100, true)
        .choose({64, top_k})
        .kernel;
  };
  EXPECT_EQ(kernel(256, 8), Kernel::kMma);
  EXPECT_EQ(kernel(8, 2), Kernel::kWgmma);
}

TEST(GpuPlanner, TilesAreNarrowOrClusteredWhereAnExpertsRowsSuitThat) {
  const auto width = [](PolicyId policy, int load) {
    return Layer{policy, 2048, 768, 128}.planner(kH100, true).choose({16 * load, 8}).tile_tokens;
  };
  EXPECT_EQ(width(PolicyId::kMxfp4, 16), wgmma::kNarrowTileTokens);
  EXPECT_EQ(width(PolicyId::kMxfp4, 32), 160);
  EXPECT_EQ(width(PolicyId::kMxfp4, 1024), 160);
  EXPECT_EQ(width(PolicyId::kBf16Rows, 128), 160);
  EXPECT_EQ(width(PolicyId::kBf16Rows, 176), 192);
  EXPECT_EQ(width(PolicyId::kBf16Rows, 256), 320);
  EXPECT_EQ(width(PolicyId::kBf16Rows, 1024), 384);
  EXPECT_EQ(width(PolicyId::kFp8Rows, 16), 128);
  EXPECT_EQ(width(PolicyId::kFp8Rows, 128), 256);
  EXPECT_EQ(width(PolicyId::kFp8Rows, 256), 128);
  EXPECT_EQ(width(PolicyId::kFp8Rows, 1024), 256);
}

TEST(GpuPlanner, TheInputIsSpreadOnlyForManyRowsOfBothKinds) {
  const auto spreads = [](int intermediate, int tokens, Kernel kernel) {
    return Layer{PolicyId::kBf16Rows, 4096, intermediate, 8}
        .planner(kH100, true)
        .forms(tokens, 2, {kernel, 64})
        .sorted_x;
  };
  EXPECT_TRUE(spreads(14336, 4096, Kernel::kWgmma));
  EXPECT_FALSE(spreads(14336, 4096, Kernel::kMma));
  EXPECT_FALSE(spreads(14336, 512, Kernel::kWgmma));
  EXPECT_FALSE(spreads(768, 4096, Kernel::kWgmma));
}

TEST(GpuPlanner, BlocksSortForThemselvesOnlyWithAThreadForEachPair) {
  const Planned planner = Layer{PolicyId::kMxfp4, 2048, 768, 128}.planner(kH100, true);
  EXPECT_EQ(planner.forms(1, 8, {Kernel::kMma, 1}).sorter, Sorter::kNobody);
  EXPECT_EQ(planner.forms(32, 8, {Kernel::kMma, 8}).sorter, Sorter::kEveryBlock);
  EXPECT_EQ(planner.forms(33, 8, {Kernel::kMma, 8}).sorter, Sorter::kKernel);
  EXPECT_EQ(planner.forms(1, 8, {Kernel::kWgmma, 16}).sorter, Sorter::kKernel);
}

TEST(GpuPlanner, BlocksSortForThemselvesOnlyIfTheirSharedMemoryHoldsEveryExpert) {
  const Layer layer{PolicyId::kMxfp4, 2048, 768, 4096};
  EXPECT_EQ(layer.planner(kH100, true).forms(2, 8, {Kernel::kMma, 2}).sorter, Sorter::kEveryBlock);
  EXPECT_EQ(layer.planner(kAda, false).forms(2, 8, {Kernel::kMma, 2}).sorter, Sorter::kKernel);
}

TEST(GpuPlanner, ABatchInvariantLayerKeepsOneOrderOfSummation) {
  for (const bool has_wgmma : {false, true}) {
    const Planned planner = Layer{PolicyId::kNvfp4, 2048, 768, 128, true}.planner(kH100, has_wgmma);
    for (const int tokens : {1, 8, 300, 70000}) {
      for (const Tactic& tactic : planner.candidates({tokens, 8})) {
        EXPECT_EQ(tactic,
                  (Tactic{has_wgmma ? Kernel::kWgmma : Kernel::kMma, tactic.tile_tokens, 1, 1}));
      }
    }
  }
}

TEST(TileList, TasksCoverEveryRowAndPartOnce) {
  std::mt19937 random(3);
  for (const int tile_tokens : {1, 7, 8, 16, 100, 128, 160, 256, 320}) {
    constexpr int kExperts = 12;
    constexpr int kParts = 3;
    std::vector<TileGroup> entries;
    std::vector<int> owner;
    for (int expert = 0; expert < kExperts; ++expert) {
      const auto rows = static_cast<int>(random() % (2U << expert));
      const TileGroup whole{expert, static_cast<int>(owner.size()), rows,
                            static_cast<int>(entries.size())};
      for (int tile = 0; tile < ceil_div(rows, tile_tokens); ++tile) {
        entries.push_back(group_of(whole, tile, tile_tokens));
      }
      owner.insert(owner.end(), rows, expert);
    }
    const int capacity = tile_capacity(static_cast<int>(owner.size()), kExperts, tile_tokens);
    ASSERT_LE(entries.size(), capacity);
    entries.resize(capacity);

    const TileList list{entries.data(), capacity, tile_tokens};
    const bool even = tile_tokens != 128;
    std::vector<int> visits(owner.size() * kParts);
    for (int index = 0; list.task(index, kParts, even).rows > 0; ++index) {
      const Task task = list.task(index, kParts, even);
      ASSERT_LE(task.rows, tile_tokens);
      ASSERT_LT(task.part, kParts);
      for (int row = task.first_row; row < task.first_row + task.rows; ++row) {
        ASSERT_EQ(owner.at(row), task.expert);
        ++visits.at(row * kParts + task.part);
      }
    }
    EXPECT_EQ(std::ranges::count(visits, 1), visits.size());
  }
}

}  // namespace
}  // namespace moefuse::cuda
