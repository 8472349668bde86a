// Spreads the elements of several buffers over XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace fnopt {

namespace ffi = xla::ffi;

// Long enough to be worth waking a thread. It is fixed, so no sum depends on the core count.
constexpr size_t kBlockSize = 1 << 16;

struct Block {
  size_t leaf, begin, end;
};

inline void AppendBlocks(std::vector<Block>& blocks, size_t leaf, size_t size) {
  for (size_t begin = 0; begin < size; begin += kBlockSize) {
    blocks.push_back({leaf, begin, std::min(size, begin + kBlockSize)});
  }
}

inline ffi::Future Failure(ffi::Error error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetError(std::move(error));
  return future;
}

// Calls `job.Run(i, blocks[i])` for every i, and then `job.Finish()`. The caller works too,
// but never waits: it may be one of the pool's threads, and all of those may be callers.
template <class Job>
ffi::Future RunInParallel(ffi::ThreadPool pool, std::vector<Block> blocks, Job job) {
  struct Shared {
    std::vector<Block> blocks;
    Job job;
    std::atomic<size_t> workers, next{0};
    ffi::Promise done{};
  };
  size_t elements = 0;
  for (const Block& block : blocks) elements += block.end - block.begin;
  const size_t workers =
      std::max<int64_t>(1, std::min<int64_t>(pool.num_threads(), elements / kBlockSize));

  const std::shared_ptr<Shared> shared(new Shared{std::move(blocks), std::move(job), workers});
  ffi::Future future(shared->done);
  auto work = [shared] {
    for (size_t i; (i = shared->next++) < shared->blocks.size();) {
      shared->job.Run(i, shared->blocks[i]);
    }
    if (--shared->workers == 0) {
      shared->job.Finish();
      shared->done.SetAvailable();
    }
  };
  for (size_t i = 1; i < workers; ++i) pool.Schedule(decltype(work)(work));
  work();
  return future;
}

}  // namespace fnopt
