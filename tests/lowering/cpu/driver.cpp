// Runs forward and backward without torch, so that they can be built for another processor.
// The file holds all tensors. Standard input gives their places, in the order read below.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <iostream>
#include <string>

#include "backward.h"
#include "forward.h"

using namespace attnpass;

static double number() {
  std::string word;
  std::cin >> word;
  return std::stod(word);
}

int main(int, char** arguments) {
  const int file = open(arguments[1], O_RDWR);
  char* memory = static_cast<char*>(mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  auto tensor = [&] {
    const int64_t start = number();
    Strided x{start < 0 ? nullptr : memory + start, Dtype(number())};
    for (int64_t* stride : {&x.batch_stride, &x.head_stride, &x.row_stride, &x.column_stride}) *stride = number();
    return x;
  };
  for (int cases = number(); cases > 0; --cases) {
    Problem p{};
    Gradients grad;
    for (int64_t* size : {&p.batches, &p.heads, &p.kv_heads, &p.queries, &p.keys, &p.key_size, &p.value_size}) *size = number();
    for (float* x : {&p.scale, &p.softcap, &p.fill}) *x = number();
    for (bool* flag : {&p.hidden_adds_score, &p.hidden_adds_bias, &p.has_rough_sums}) *flag = number();
    for (Strided* x : {&p.query, &p.key, &p.value, &p.bias, &p.sinks, &grad.out}) *x = tensor();
    p.plan = Plan(static_cast<const int64_t*>(tensor().data));
    for (Strided* x : {&p.out, &grad.query, &grad.key, &grad.value, &p.row_max, &p.row_log_sum, &grad.row_dot}) *x = tensor();
    Forward forward(p);
    Backward backward(p, grad);
    for (int64_t b = 0; b < p.batches; ++b) {
      for (int64_t kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
        for (int64_t item = 0; item < Items(p).per_kv_head(); ++item) {
          const Rows rows = Items(p).rows(p, b, kv_head, item);
          forward.run(rows, rows);
        }
        backward.run(b, kv_head, {b, grad.query, {}}, [](int64_t) { return true; });
      }
    }
  }
}
