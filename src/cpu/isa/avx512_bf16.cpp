// AVX-512 with BF16 and VBMI.
#include "cpu/isa/avx512_bf16.h"

#include "cpu/isa/multiply.h"

namespace moefuse::cpu {

const BandKernel kAvx512Bf16Kernel = kKernelFor<Avx512Bf16>;

}  // namespace moefuse::cpu
