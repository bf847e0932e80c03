#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/base/file_descriptor.h"

namespace kiln {

// Any number of byte strings. They travel as a u32 count, a u32 length for each, then the bytes.
using Message = std::vector<std::string>;

// One end of a two-way pipe between a process and its child. It never raises SIGPIPE. One thread
// may send while another receives.
class Pipe {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  explicit Pipe(FileDescriptor socket) : socket_(std::move(socket)) {}

  // In a ChildProcess: its own end. From now on the process exits as soon as the parent's end
  // closes, whatever it is doing. Throws kInvalid if stdin is not such a pipe.
  static Pipe ToParent();

  // Both fail if the other end has gone or the deadline passes, and leave the pipe unusable.
  [[nodiscard]] bool Send(std::span<const std::string_view> parts,
                          Clock::time_point deadline = kNever);
  [[nodiscard]] bool Send(std::initializer_list<std::string_view> parts,
                          Clock::time_point deadline = kNever) {
    return Send(std::span(parts.begin(), parts.size()), deadline);
  }
  std::optional<Message> Receive(Clock::time_point deadline = kNever);

  // True once a message has begun to arrive or the other end has gone. It consumes nothing.
  bool WaitReadable(std::chrono::milliseconds timeout) const;

  // Every wait then calls `keep_waiting` at least once a kTick, and fails if it returns false. It
  // may throw.
  static constexpr std::chrono::milliseconds kTick{50};
  void WhileWaiting(std::function<bool()> keep_waiting) { keep_waiting_ = std::move(keep_waiting); }

  // A further pipe between the same two processes, whose other end AcceptBranch() returns. Both are
  // empty if the other end has gone. A pipe that is branched carries no messages, and any thread
  // may branch it.
  std::optional<Pipe> Branch() const;
  std::optional<Pipe> AcceptBranch() const;

 private:
  bool WaitFor(short events, Clock::time_point deadline) const;
  bool ReadExactly(void* data, size_t size, Clock::time_point deadline);

  FileDescriptor socket_;
  std::function<bool()> keep_waiting_;
};

// A child in a process group of its own, so that Ctrl-C reaches only the parent. Its stdin is a
// Pipe, and its stdout is joined to our stderr.
class ChildProcess {
 public:
  // Searches PATH for a `program` with no slash. Throws kUnavailable if it cannot start.
  ChildProcess(const std::string& program, const std::vector<std::string>& arguments);
  // Stops the child. In a fork of the process that started it, only closes the pipe.
  ~ChildProcess();
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;

  Pipe& pipe() { return *pipe_; }
  pid_t pid() const { return pid_; }
  // False after a fork, when the pipe must not be used.
  bool IsOurs() const { return parent_ == getpid(); }

  // Kills the child if it still runs, and says how it ended, such as "exit status 1".
  std::string Stop();
  // After Stop(), the signal that ended it, or 0 if it exited.
  int fatal_signal() const { return fatal_signal_; }

 private:
  std::optional<Pipe> pipe_;
  pid_t parent_ = getpid();
  pid_t pid_ = 0;
  int fatal_signal_ = 0;
};

// Names the running program, even after an upgrade has replaced its file.
inline constexpr const char* kThisProgram = "/proc/self/exe";

// The `kiln` program: KILN_PROGRAM, else the one beside the file that holds this code (or in `bin`
// there or one folder up), else the one on PATH.
std::string FindKilnProgram();

}  // namespace kiln
