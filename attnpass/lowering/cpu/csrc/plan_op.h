// attnpass::plan, which lays a plan out and fills it, and the check that a buffer is a sound plan.
#pragma once

#include "planner.h"
#include "tensors.h"

namespace attnpass {

constexpr int64_t kHeaderSize = sizeof(Header) / 8, kInstructionSize = sizeof(Instruction) / 8;

// Throws unless every read that the kernels make through this plan stays inside it.
inline Plan checked_plan(const Tensor& buffer, int64_t batches, int64_t heads, int64_t queries, int64_t keys) {
  typed("the plan", buffer, at::kLong);
  const int64_t size = buffer.numel();
  TORCH_CHECK(buffer.is_cpu() && buffer.dim() == 1 && buffer.is_contiguous() && size >= kHeaderSize,
              "attnpass: this is not a plan");
  const Plan plan(buffer.const_data_ptr<int64_t>());
  const Header& header = plan.header();
  TORCH_CHECK(header.queries == queries && header.keys == keys, "attnpass: the plan is for ", header.queries, " x ",
              header.keys, " scores, not ", queries, " x ", keys);
  TORCH_CHECK(header.instructions >= 0 && header.instructions <= (size - kHeaderSize) / kInstructionSize,
              "attnpass: the plan's program is cut short");
  const int64_t blocks = ceil_div(queries, kBlock);
  auto check = [&](const Array& array, int64_t rows, int64_t columns, bool columns_broadcast = false) {
    const bool shaped = (array.batches == 1 || array.batches == batches) && (array.heads == 1 || array.heads == heads) &&
                        (array.rows == 1 || array.rows == rows) &&
                        (array.columns <= size || !array.batches || !array.heads || !array.rows) &&
                        (array.columns >= columns || (columns_broadcast && array.columns == 1));
    TORCH_CHECK(shaped && array.offset >= 0 &&
                    double(array.batches) * array.heads * array.rows * array.columns <= double(size - array.offset),
                "attnpass: the plan does not fit this call");
  };
  check(header.tiles, blocks, ceil_div(ceil_div(keys, kBlock), 8));
  if (header.strong.size()) check(header.strong, blocks, keys, true);
  if (header.summary.size()) check(header.summary, blocks, sizeof(BiasSummary) / 8);
  int depth = 0;
  for (const Instruction& step : plan) {
    TORCH_CHECK(step.opcode >= kAnd && step.opcode <= kTable, "attnpass: unknown opcode ", step.opcode);
    const int taken = step.opcode == kNot ? 1 : step.opcode < kNot ? 2 : 0;
    TORCH_CHECK(depth >= taken && depth - taken < kMaxDepth, "attnpass: the mask program is malformed or too deep");
    depth += 1 - taken;
    if (step.compares()) check(step.first, 1, queries), check(step.second, 1, keys);
    if (step.opcode != kTable) continue;
    TORCH_CHECK(step.keys_per_column >= 1, "attnpass: a table's column must cover at least one key");
    check(step.first, blocks, keys ? (keys - 1) / step.keys_per_column + 1 : 0, true);
  }
  TORCH_CHECK(depth <= 1, "attnpass: the mask program is malformed or too deep");
  return plan;
}

// plan_size() in ops.py predicts the size of this layout.
class PlanBuilder {
 public:
  PlanBuilder(at::IntArrayRef program, at::TensorList operands, const MaybeTensor& bias, bool bias_by_distance,
              int64_t queries, int64_t keys)
      : header_{queries, keys, int64_t(program.size() / 2)}, bias_by_distance_(bias_by_distance) {
    TORCH_CHECK(queries >= 0 && queries <= kMaxLength && keys >= 0 && keys <= kMaxLength,
                "attnpass: lengths must be between 0 and ", kMaxLength);
    TORCH_CHECK(program.size() % 2 == 0, "attnpass: a mask program is a list of (opcode, argument) pairs");
    size_ = kHeaderSize + header_.instructions * kInstructionSize;
    auto take = [&](at::ScalarType type) -> const Tensor& {
      TORCH_CHECK(sources_.size() < operands.size(), "attnpass: the mask program needs more operands");
      return typed("a mask operand", operands[sources_.size()], type);
    };
    for (size_t i = 0; i < program.size(); i += 2) {
      Instruction step{program[i], program[i + 1]};
      if (step.compares()) {
        step.first = place_values(take(at::kLong), queries, 1);
        step.second = place_values(take(at::kLong), 1, keys);
      } else if (step.opcode == kTable) {
        const Tensor& table = take(at::kBool);
        step.first = place_words(table, step.keys_per_column == 1 || table.dim() != 4 ? keys : table.size(3));
      }
      program_.push_back(step);
    }
    TORCH_CHECK(sources_.size() == operands.size(), "attnpass: the mask program has operands left over");
    if (given(bias)) place_bias(*bias);
    header_.tiles = place(batches_, heads_, ceil_div(queries, kBlock), ceil_div(ceil_div(keys, kBlock), 8));
  }

  Tensor build() const {
    const Tensor result = at::empty({size_}, at::kLong);
    int64_t* buffer = result.mutable_data_ptr<int64_t>();
    std::memcpy(buffer, &header_, sizeof header_);
    std::copy(program_.begin(), program_.end(), reinterpret_cast<Instruction*>(buffer + kHeaderSize));
    const Plan plan = checked_plan(result, batches_, heads_, header_.queries, header_.keys);
    for (const Source& source : sources_) fill(source, plan, buffer);
    std::fill_n(buffer + header_.tiles.offset, header_.tiles.size(), 0);
    if (!header_.keys) return result;
    each_row(header_.tiles, 8 * header_.keys, [&] {
      return [&, sorter = TileSorter(plan)](int64_t b, int64_t h, int64_t block) mutable {
        sorter.sort(b, h, block, reinterpret_cast<uint8_t*>(buffer + header_.tiles.at(b, h, block)));
      };
    });
    return result;
  }

 private:
  enum class Kind { kValues, kTable, kBias };
  struct Source {
    Kind kind;
    Strided from;
    Array to;
  };

  Array place(int64_t batches, int64_t heads, int64_t rows, int64_t columns) {
    const Array array{size_, batches, heads, rows, columns};
    size_ += array.size();
    return array;
  }

  Strided join(const Tensor& operand, int64_t rows, int64_t columns, bool broadcasts) {
    TORCH_CHECK(operand.dim() == 4, "attnpass: mask operands must have four dimensions");
    if (batches_ == 1) batches_ = operand.size(0);
    if (heads_ == 1) heads_ = operand.size(1);
    const int64_t batches = operand.size(0) == 1 ? 1 : batches_, heads = operand.size(1) == 1 ? 1 : heads_;
    return view("a mask operand", operand, {batches, heads, rows, columns}, broadcasts);
  }

  Array place_values(const Tensor& values, int64_t rows, int64_t columns) {
    Strided from = join(values, rows, columns, false);
    from.column_stride += from.row_stride;  // one of the two is zero
    sources_.push_back({Kind::kValues, from, place(values.size(0), values.size(1), 1, rows * columns)});
    return sources_.back().to;
  }

  Array place_words(const Tensor& dense, int64_t columns, Kind kind = Kind::kTable) {
    const Strided from = join(dense, header_.queries, columns, true);
    sources_.push_back({kind, from, place(dense.size(0), dense.size(1), ceil_div(dense.size(2), kBlock), dense.size(3))});
    return sources_.back().to;
  }

  void place_bias(const Tensor& bias) {
    dtype_of(bias.scalar_type());
    const int64_t distances = header_.queries + header_.keys - 1;
    if (bias_by_distance_) view("the bias", bias, {bias.size(0), bias.size(1), 1, distances});
    const Array words = place_words(bias, bias_by_distance_ ? distances : header_.keys, Kind::kBias);
    if (!bias_by_distance_) header_.strong = words;
    header_.summary = place(words.batches, words.heads, words.rows, sizeof(BiasSummary) / 8);
  }

  template <class MakeWorker>
  static void each_row(const Array& array, int64_t cost_per_row, MakeWorker make_worker) {
    const int64_t rows = array.batches * array.heads * array.rows;
    run_tasks(rows, double(rows) * cost_per_row, [&] {
      return [&, worker = make_worker()](int64_t task) mutable {
        worker(task / array.rows / array.heads, task / array.rows % array.heads, task % array.rows);
      };
    });
  }

  void fill(const Source& source, Plan plan, int64_t* buffer) const {
    const auto& [kind, from, to] = source;
    auto fill_row = [&, kind = kind, &from = from, &to = to](int64_t b, int64_t h, int64_t block) {
      const int64_t offset = from.offset(b, h, block * kBlock);
      Word* row = reinterpret_cast<Word*>(buffer + to.at(b, h, block));
      if (kind == Kind::kValues) {
        const int64_t* values = static_cast<const int64_t*>(from.data) + offset;
        for (int64_t i = 0; i < to.columns; ++i) row[i] = values[i * from.column_stride];
      } else if (kind == Kind::kTable) {
        pack_table(from, offset, plan.rows_in(block), to.columns, row);
      } else {
        const BiasSummary summary =
            pack_bias(from, offset, plan.rows_in(block), to.columns, bias_by_distance_ ? -kInf : kFaint, row);
        std::memcpy(buffer + header_.summary.at(b, h, block), &summary, sizeof summary);
      }
    };
    each_row(to, to.columns * (to.rows > 1 ? kBlock : 1), [&] { return fill_row; });
  }

  Header header_;
  bool bias_by_distance_;
  int64_t size_ = 0, batches_ = 1, heads_ = 1;
  std::vector<Instruction> program_;
  std::vector<Source> sources_;
};

inline Tensor plan(at::IntArrayRef program, at::TensorList operands, const MaybeTensor& bias, bool bias_by_distance,
                   int64_t queries, int64_t keys) {
  return PlanBuilder(program, operands, bias, bias_by_distance, queries, keys).build();
}

}  // namespace attnpass
