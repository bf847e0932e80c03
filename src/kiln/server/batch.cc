#include "kiln/server/batch.h"

#include "kiln/rpc/transport.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln::server {
namespace {

constexpr size_t kWindow = 256;
// Well within the 4 MiB that a client receives by default, and small enough that the client works
// on one message while the next is on its way.
constexpr size_t kMessageBytes = 256 << 10;

std::string Serialize(std::span<const std::pair<size_t, FrontDesk::Answer>> results) {
  v1::CompileBatchResponse message;
  for (const auto& [index, answer] : results) {
    v1::CompileBatchResponse::Result& result = *message.add_results();
    result.set_index(index);
    if (const Error* error = std::get_if<Error>(&answer)) {
      const grpc::Status status = rpc::ToStatus(*error);
      result.mutable_failure()->set_code(status.error_code());
      result.mutable_failure()->set_message(status.error_message());
    } else {
      const auto& served = std::get<FrontDesk::Served>(answer);
      served.Describe(*result.mutable_response());
      result.mutable_response()->set_artifact(served.found.entry->artifact);
    }
  }
  return message.SerializeAsString();
}

}  // namespace

void Batch::Start(Caller caller, std::vector<std::string_view> requests) {
  caller_ = std::move(caller);
  quota_ = desk_.QuotaOf(caller_.team);
  requests_ = std::move(requests);
  Advance(std::unique_lock(mutex_));
}

void Batch::OnSent(bool delivered) {
  std::unique_lock lock(mutex_);
  sending_ = false;
  abandoned_ |= !delivered;
  Advance(std::move(lock));
}

void Batch::Advance(std::unique_lock<std::mutex> lock) {
  if (std::exchange(starting_, true)) return;
  abandoned_ |= caller_.HasLeft();
  while (!abandoned_ && started_ < requests_.size() && running_ < quota_ &&
         running_ + ready_.size() < kWindow) {
    const size_t index = started_++;
    ++running_;
    lock.unlock();
    desk_.Compile(requests_[index], caller_, warm_, [this, index](FrontDesk::Answer answer) {
      std::unique_lock lock(mutex_);
      --running_;
      ready_.emplace_back(index, std::move(answer));
      Advance(std::move(lock));
    });
    lock.lock();
  }
  starting_ = false;

  if (sending_) return;
  if (!abandoned_ && !ready_.empty()) {
    sending_ = true;
    const bool more_to_come = running_ > 0;
    lock.unlock();
    if (!more_to_come) return SendReady();
    pacer_.Post([this] { SendReady(); });
  } else if (running_ == 0) {
    lock.unlock();
    Close();
  }
}

void Batch::SendReady() { Send(Serialize(TakeOneMessage())); }

std::vector<Batch::Result> Batch::TakeOneMessage() {
  const std::scoped_lock lock(mutex_);
  std::vector<Result> results;
  for (size_t bytes = 0; !ready_.empty() && bytes < kMessageBytes; ready_.pop_front()) {
    const auto* served = std::get_if<FrontDesk::Served>(&ready_.front().second);
    bytes += served != nullptr ? served->found.entry->artifact.size() : 0;
    results.push_back(std::move(ready_.front()));
  }
  return results;
}

}  // namespace kiln::server
