// AdamW's seven streams, four read and three written, with next to no arithmetic.
#include <stddef.h>

void bare(size_t n, const float* restrict g, float* restrict p, float* restrict m,
          float* restrict v) {
#pragma omp parallel for simd
  for (size_t i = 0; i < n; ++i) {
    p[i] += g[i];
    m[i] += g[i];
    v[i] += g[i];
  }
}
