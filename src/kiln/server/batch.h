#pragma once

#include <deque>
#include <mutex>
#include <span>

#include "kiln/server/front_desk.h"
#include "kiln/server/pacer.h"

namespace kiln::server {

// The stream that answers a CompileBatch call. It sends each result as it is ready, and results
// that are ready together in one message. A window on the graphs under way keeps a long batch from
// filling the queue or its team's quota, and a slow reader from filling memory.
class Batch {
 public:
  // A message costs far more than a result in it, and when a job starts, each compile that ends is
  // owed to thousands of streams. So streams with more to come take turns this far apart, and
  // results gather while they wait. A lone stream hardly waits.
  static constexpr std::chrono::microseconds kTurn{400};

  virtual ~Batch() = default;

 protected:
  Batch(FrontDesk& desk, Pacer& pacer, bool warm) : desk_(desk), pacer_(pacer), warm_(warm) {}

  // The requests must live until Close().
  void Start(Caller caller, std::vector<std::string_view> requests);
  void OnSent(bool delivered);

  // Sends a serialized CompileBatchResponse, and later calls OnSent().
  virtual void Send(std::string message) = 0;
  // The last call. It may destroy the batch.
  virtual void Close() = 0;

 private:
  using Result = std::pair<size_t, FrontDesk::Answer>;

  void Advance(std::unique_lock<std::mutex> lock);
  void SendReady();
  std::vector<Result> TakeOneMessage();

  FrontDesk& desk_;
  Pacer& pacer_;
  const bool warm_;
  Caller caller_;
  size_t quota_ = 0;
  std::vector<std::string_view> requests_;

  std::mutex mutex_;
  size_t started_ = 0;
  size_t running_ = 0;
  std::deque<Result> ready_;
  bool starting_ = false;  // A thread is starting graphs, and will look at the rest afterwards.
  bool sending_ = false;
  bool abandoned_ = false;
};

}  // namespace kiln::server
