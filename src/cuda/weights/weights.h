// One GEMM's weights on the GPU: the choice of policy, and the rows that it needs.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "cuda/gemm/gemm.h"

namespace moefuse::cuda {

// All but the addresses.
GemmWeights describe_weights(const LayerSpec& spec, const GemmSource& source);

// Appends the packed copy and the tables, as far as the GEMM has them.
void list_rows(const GemmWeights& weights, std::string_view name, std::vector<RowShape>& shapes);

// Fills in the addresses, taking those of list_rows() from the front of `own`.
void bind_weights(GemmWeights& weights, const GemmSource& in_place,
                  std::span<std::byte* const>& own);

// Throws if packing could not keep the values exactly, and may not round them. `scratch` is on the
// device.
void require_packable(const GemmWeights& weights, const GemmSource& source, bool may_round,
                      int* scratch, Stream stream);

// Throws unless rows [first_row, first_row + count) unpack to what was packed.
void require_unpackable(const GemmWeights& weights, std::string_view name, int first_row, int count,
                        Device device, Stream stream);

}  // namespace moefuse::cuda
