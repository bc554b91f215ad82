// One GEMM's weights on the GPU: the choice of policy, and the rows that it needs.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "cuda/gemm/gemm.h"
#include "cuda/runtime/tensor_map.h"

namespace moefuse::cuda {

// All but the addresses.
GemmWeights describe_weights(const LayerSpec& spec, const GemmSource& source);

// Appends the packed copy and the tables, as far as the GEMM has them.
void list_rows(const GemmWeights& weights, std::string_view name, std::vector<RowShape>& shapes);

// Fills in the addresses, taking those of list_rows() from the front of `own`.
void bind_weights(GemmWeights& weights, const GemmSource& in_place,
                  std::span<std::byte* const>& own);

// For the copy engine. In place, a box is 128 bytes of `rows` rows of one half, and its corner is
// {byte, 0, row, expert}. Packed, it is `chunks` chunks of `rows` units, from {0, 2 * chunk, unit,
// expert}: a chunk is two pieces, because a box's side is at most 256 elements.
// Rows in place may be cut into `parts` of equal length, each of which is then a row of the box.
CUtensorMap weight_map(const GemmWeights& weights, int half, unsigned rows, unsigned chunks,
                       unsigned parts = 1);

// Throws if packing could not keep the values exactly, and may not round them. `scratch` is on the
// device.
void require_packable(const GemmWeights& weights, const GemmSource& source, int first_row,
                      bool may_round, int* scratch, Stream stream);

// Throws unless rows [first_row, first_row + count) unpack to what was packed.
void require_unpackable(const GemmWeights& weights, std::string_view name, int first_row, int count,
                        Device device, Stream stream);

}  // namespace moefuse::cuda
