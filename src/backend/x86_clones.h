#pragma once

// Compiles a function for each of these x86 extensions too, and picks one when the library loads.
#ifdef __x86_64__
#define MOEFUSE_X86_CLONES(...) [[gnu::target_clones(__VA_ARGS__, "default")]]
#else
#define MOEFUSE_X86_CLONES(...)
#endif
