// Runs every loop on buffers that start off any vector boundary and end with their allocation.
#include "loops.h"

#include <cstdio>
#include <memory>

namespace fnopt {
namespace {

template <class T>
struct Buffer {
  Buffer(size_t offset, size_t size, float value = 1)
      : all(new T[offset + size]), data(all.get() + offset) {
    for (size_t i = 0; i < offset + size; ++i) {
      if constexpr (std::is_same_v<T, Code>) {
        all[i] = static_cast<Code>(i * (2 * offset + 1));
      } else {
        all[i] = Narrow<T, false>(decltype(Widen(T{})){value}, 0);
      }
    }
  }
  std::unique_ptr<T[]> all;
  T* data;
};

// Returns how many elements were written that should not have been, or the reverse.
template <class Isa, class Rule, class P, class G, class M, bool kStochastic>
int Faults() {
  // No step leaves a parameter at this value. Among all the codes, some would leave it at 1.
  constexpr float kStart = std::is_same_v<M, Code> ? 1024 : 1;
  int faults = 0;
  for (size_t size : {0, 1, 7, 15, 17, 31, 33, 63, 65, 255, 1029, 4099}) {
    for (size_t offset = 1; offset < 8; ++offset) {
      Buffer<P> param(offset, size, kStart);
      Buffer<G> grad(offset + 1, size);
      Buffer<M> first(offset + 2, size), second(offset + 3, size), third(offset + 5, size);
      Leaf leaf{param.data, grad.data, {first.data, second.data, third.data}, 1, {}, ~0u - 9};
      std::fill(std::begin(leaf.coefficients), std::end(leaf.coefficients), 0.5);
      Isa::template Run<Step<Rule, P, G, M, kStochastic, true>, const Leaf&>(leaf, size_t{0}, size);
      for (size_t i = 0; i < offset + size; ++i) {
        faults += (Widen(param.all[i]) == kStart) != (i < offset);
      }
      faults += Isa::template Run<SumOfSquares<G>>(grad.data, 1.0, size_t{0}, size) != size;
    }
  }
  return faults;
}

template <class Isa, class Rule>
int FaultsOfRule() {
  int with_codes = 0;
  if constexpr (kHasCodes<Rule>) {
    with_codes = Faults<Isa, Rule, float, float, Code, true>() +
                 Faults<Isa, Rule, BFloat16, BFloat16, Code, true>();
  }
  return with_codes + Faults<Isa, Rule, double, double, double, false>() +
         Faults<Isa, Rule, float, float, float, false>() +
         Faults<Isa, Rule, float, float, BFloat16, true>() +
         Faults<Isa, Rule, Float16, Float16, float, false>() +
         Faults<Isa, Rule, BFloat16, float, BFloat16, false>() +
         Faults<Isa, Rule, BFloat16, BFloat16, BFloat16, true>();
}

}  // namespace
}  // namespace fnopt

int main() {
  using namespace fnopt;
  int faults = 0;
  ForEachSupported([&](auto isa) {
    using Isa = decltype(isa);
    ForEachRule([&](const char*, auto rule) { faults += FaultsOfRule<Isa, decltype(rule)>(); });
    std::printf("%s: %d faults so far\n", Isa::kName, faults);
  });
  return faults != 0;
}
