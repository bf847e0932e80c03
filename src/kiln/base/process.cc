#include "kiln/base/process.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <thread>

#include "kiln/base/error.h"

// find_package(kiln) defines it in a program that links the C++ SDK. See cmake/program_path.cc.
extern "C" [[gnu::weak]] const char* KilnInstalledProgram();

namespace kiln {
namespace {

// Past these, the other end is not speaking our protocol.
constexpr uint32_t kMaxParts = 1 << 20;
constexpr uint32_t kMaxPartBytes = 1 << 30;

void AppendLength(std::string& frame, size_t length) {
  const auto narrow = static_cast<uint32_t>(length);
  frame.append(reinterpret_cast<const char*>(&narrow), sizeof narrow);
}

// With a standard descriptor closed, a new one takes its number, and would get the program's
// output.
FileDescriptor AboveStandard(FileDescriptor descriptor) {
  if (descriptor.get() > STDERR_FILENO) return descriptor;
  return FileDescriptor(fcntl(descriptor.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
}

// Returns this process's end, and then the child's.
std::pair<FileDescriptor, FileDescriptor> MakeSocketPair() {
  std::array<int, 2> ends{-1, -1};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0) {
    std::pair pair{AboveStandard(FileDescriptor(ends[0])), AboveStandard(FileDescriptor(ends[1]))};
    if (pair.first && pair.second) return pair;
  }
  Fail(ErrorCode::kUnavailable, "cannot make a pipe: {}", std::strerror(errno));
}

// One byte that carries a file descriptor across a socket.
struct DescriptorMessage {
  explicit DescriptorMessage(int descriptor) {
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_len = CMSG_LEN(sizeof descriptor);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  }
  DescriptorMessage(const DescriptorMessage&) = delete;
  DescriptorMessage& operator=(const DescriptorMessage&) = delete;

  int descriptor() const {
    int descriptor = -1;
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&header)) {
      std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    }
    return descriptor;
  }

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

// The shared library or the program into which this file was linked.
std::filesystem::path FileOfThisCode() {
  Dl_info info{};
  link_map* map = nullptr;
  dladdr1(&kMaxParts, &info, reinterpret_cast<void**>(&map), RTLD_DL_LINKMAP);
  const bool is_library = map != nullptr && map->l_name[0] != '\0';
  std::error_code ignored;
  return std::filesystem::canonical(is_library ? map->l_name : kThisProgram, ignored);
}

}  // namespace

Pipe Pipe::ToParent() {
  struct stat status{};
  if (fstat(STDIN_FILENO, &status) != 0 || !S_ISSOCK(status.st_mode)) {
    Invalid("kiln starts this command by itself; it is not for use from a shell");
  }
  std::thread([] {
    pollfd parent{.fd = STDIN_FILENO, .events = POLLRDHUP};
    while (poll(&parent, 1, -1) <= 0) continue;
    _exit(0);
  }).detach();
  return Pipe(FileDescriptor(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)));
}

bool Pipe::Send(std::span<const std::string_view> parts, Clock::time_point deadline) {
  std::string frame;
  AppendLength(frame, parts.size());
  for (const std::string_view part : parts) {
    if (part.size() > kMaxPartBytes) Invalid("{} bytes are too many for one message", part.size());
    AppendLength(frame, part.size());
  }
  for (const std::string_view part : parts) frame += part;

  for (std::string_view rest = frame; !rest.empty();) {
    const ssize_t sent = send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent >= 0) {
      rest.remove_prefix(sent);
    } else if (errno != EAGAIN || !WaitFor(POLLOUT, deadline)) {
      return false;
    }
  }
  return true;
}

std::optional<Message> Pipe::Receive(Clock::time_point deadline) {
  uint32_t count = 0;
  if (!ReadExactly(&count, sizeof count, deadline) || count > kMaxParts) return std::nullopt;
  std::vector<uint32_t> lengths(count);
  if (!ReadExactly(lengths.data(), count * sizeof(uint32_t), deadline)) return std::nullopt;
  Message message;
  for (const uint32_t length : lengths) {
    if (length > kMaxPartBytes) return std::nullopt;
    std::string& part = message.emplace_back(length, '\0');
    if (!ReadExactly(part.data(), length, deadline)) return std::nullopt;
  }
  return message;
}

bool Pipe::WaitReadable(std::chrono::milliseconds timeout) const {
  return WaitFor(POLLIN, Clock::now() + timeout);
}

bool Pipe::WaitFor(short events, Clock::time_point deadline) const {
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    pollfd watched{.fd = socket_.get(), .events = events};
    const int64_t longest = keep_waiting_ ? kTick.count() : INT_MAX;
    if (poll(&watched, 1, std::clamp<int64_t>(left.count(), 0, longest)) > 0) return true;
    if (Clock::now() >= deadline || (keep_waiting_ && !keep_waiting_())) return false;
  }
}

std::optional<Pipe> Pipe::Branch() const {
  auto [ours, theirs] = MakeSocketPair();
  DescriptorMessage message(theirs.get());
  if (sendmsg(socket_.get(), &message.header, MSG_NOSIGNAL | MSG_DONTWAIT) != 1)
    return std::nullopt;
  return Pipe(std::move(ours));
}

std::optional<Pipe> Pipe::AcceptBranch() const {
  while (WaitFor(POLLIN, kNever)) {
    DescriptorMessage message(-1);
    if (recvmsg(socket_.get(), &message.header, MSG_CMSG_CLOEXEC) != 1) break;
    // With no descriptor to spare, the kernel closes the branch, which its other end sees.
    if (message.descriptor() >= 0) return Pipe(FileDescriptor(message.descriptor()));
  }
  return std::nullopt;
}

bool Pipe::ReadExactly(void* data, size_t size, Clock::time_point deadline) {
  for (size_t done = 0; done < size;) {
    const ssize_t got =
        recv(socket_.get(), static_cast<char*>(data) + done, size - done, MSG_DONTWAIT);
    if (got > 0) {
      done += got;
    } else if (got == 0 || errno != EAGAIN || !WaitFor(POLLIN, deadline)) {
      return false;
    }
  }
  return true;
}

ChildProcess::ChildProcess(const std::string& program, const std::vector<std::string>& arguments) {
  auto [own_end, childs_end] = MakeSocketPair();
  pipe_.emplace(std::move(own_end));

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, childs_end.get(), STDIN_FILENO);
  // If it is closed on exec, it is no stderr but a file that has taken a closed one's number.
  if (fcntl(STDERR_FILENO, F_GETFD) != 0) {
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  }
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);

  sigset_t no_signals;
  sigemptyset(&no_signals);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &no_signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);

  // `ps` shows this name, and "/proc/self/exe" would tell an operator nothing.
  const char* name = program == kThisProgram ? "kiln" : program.c_str();
  std::vector<char*> argv{const_cast<char*>(name)};
  for (const std::string& argument : arguments) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);

  const int error =
      posix_spawnp(&pid_, program.c_str(), &actions, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    Fail(ErrorCode::kUnavailable, "cannot start {}: {}; set KILN_PROGRAM to the kiln program",
         Quote(program), std::strerror(error));
  }
}

ChildProcess::~ChildProcess() {
  if (IsOurs()) Stop();
}

std::string ChildProcess::Stop() {
  if (pid_ == 0) return "stopped";
  const pid_t pid = std::exchange(pid_, 0);
  int status = 0;
  // A host program that ignores SIGCHLD reaps for us, and then the number may be another's.
  if (waitpid(pid, &status, WNOHANG) == 0) {
    kill(-pid, SIGKILL);
    while (waitpid(pid, &status, 0) < 0 && errno == EINTR) continue;
  }
  fatal_signal_ = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  if (fatal_signal_ != 0) return Format("signal {}", fatal_signal_);
  return Format("exit status {}", WEXITSTATUS(status));
}

std::string FindKilnProgram() {
  if (const char* named = std::getenv("KILN_PROGRAM"); named != nullptr && *named != '\0') {
    return named;
  }
  const std::filesystem::path folder = FileOfThisCode().parent_path();
  for (const char* relative : {"kiln", "bin/kiln", "../bin/kiln"}) {
    const std::filesystem::path candidate = folder / relative;
    std::error_code ignored;
    if (!folder.empty() && is_regular_file(candidate, ignored)) return candidate;
  }
  const bool is_installed =
      KilnInstalledProgram != nullptr && access(KilnInstalledProgram(), X_OK) == 0;
  return is_installed ? KilnInstalledProgram() : "kiln";
}

}  // namespace kiln
