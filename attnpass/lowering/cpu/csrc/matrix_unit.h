// The tile product through torch's own brgemm, which runs on AMX where the processor has it.
#pragma once

#include <ATen/native/CPUBlas.h>

#include <vector>

#include "product.h"

namespace attnpass {

inline bool has_matrix_unit() {
  static const bool has = at::native::cpublas::could_pack(at::kBFloat16);
  return has;
}

// A panel of pairs is the layout that the unit wants. Without one, brgemm takes plain rows.
inline void brgemm(Scalars a, Panel b, Panel c, int64_t rows, int64_t depth, bool adds) {
  const auto *left = reinterpret_cast<const at::BFloat16*>(a.data), *right = reinterpret_cast<const at::BFloat16*>(b.data);
  std::vector<at::BFloat16> plain(has_matrix_unit() ? 0 : 2 * depth * kPanel);
  for (size_t i = 0; i < plain.size(); ++i) plain[i] = right[2 * (i / kPanel / 2 * b.stride + i % kPanel) + i / kPanel % 2];
  at::native::cpublas::brgemm(rows, kPanel, 2 * depth, 2 * a.row_stride, has_matrix_unit() ? b.stride : kPanel, c.stride, adds,
                              left, has_matrix_unit() ? right : plain.data(), c.data, has_matrix_unit());
}

// Gives the unit's registers back when a thread's work is done.
struct MatrixUnitLease {
  bool is_used;
  ~MatrixUnitLease() {
    if (is_used) at::native::cpublas::brgemm_release(has_matrix_unit());
  }
};

}  // namespace attnpass
