// AVX-512 F, BW, DQ and VL.
#include "cpu/isa/avx512.h"

#include "cpu/isa/float_operands.h"
#include "cpu/isa/multiply.h"

namespace moefuse::cpu {

const BandKernel kAvx512Kernel = kKernelFor<FloatOperands<Avx512>>;

}  // namespace moefuse::cpu
