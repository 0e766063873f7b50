// Hopper's tensor cores multiply float64 as fast as its ordinary cores multiply float32.
#pragma once

namespace fusewright::sm90 {

// c (16 x 8) += a (16 x 8) * b (8 x 8), with the fragments of a TF32 mma.
__device__ __forceinline__ void mma(double (&c)[4], const double (&a)[4], const double (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
}

}  // namespace fusewright::sm90
