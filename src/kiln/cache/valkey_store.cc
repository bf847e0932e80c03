#include "kiln/cache/valkey_store.h"

#include <charconv>
#include <random>
#include <regex>

#include "kiln/base/error.h"

namespace kiln {
namespace {

// With a life, artifacts can be evicted under the volatile-* policies too, and those of old
// compilers do not stay for ever.
constexpr std::string_view kArtifactLifeSeconds = "2592000";

constexpr std::string_view kLeaseScript = R"(
  local holder = redis.call('GET', KEYS[1])
  if holder and holder ~= ARGV[1] then return 0 end
  redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
  return 1)";

constexpr std::string_view kReleaseScript = R"(
  if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end)";

std::string ArtifactName(const Key& key) { return "kiln:artifact:" + ToHex(key); }
std::string LeaseName(const Key& key) { return "kiln:lease:" + ToHex(key); }

std::string PercentDecode(std::string text) {
  for (size_t i = 0; i + 2 < text.size(); ++i) {
    const char* digits = &text[i + 1];
    uint8_t byte = 0;
    if (text[i] == '%' && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      text.replace(i, 3, 1, static_cast<char>(byte));
    }
  }
  return text;
}

}  // namespace

ValkeyStore::ValkeyStore(const ValkeyOptions& options, bool insecure)
    : endpoint_{.ca_file = options.ca_file,
                .cert_file = options.cert_file,
                .key_file = options.key_file} {
  ReadUrl(options.url);
  if (!options.password_file.empty()) {
    password_file_.emplace("--valkey-password-file", options.password_file,
                           SecretFile::Kind::kPassword);
  }
  if (!insecure && !(endpoint_.tls && (password_file_ || !password_.empty()))) {
    Invalid("--valkey needs a rediss:// URL and --valkey-password-file; or else --insecure");
  }
  std::random_device random;
  holder_ = Format("{:x}-{:x}-{:x}-{:x}", random(), random(), random(), random());
}

void ValkeyStore::ReadUrl(const std::string& url) {
  const std::regex form(R"((?:redis|valkey)(s?)://(?:([^:@]*)(?::(.*))?@)?)"
                        R"((?:\[([^\]]+)\]|([^:/@]+))(?::(\d{1,5}))?(?:/(\d*))?)");
  std::smatch parts;
  // The URL is not shown, since it may hold a password.
  if (url.size() > 2048 || !std::regex_match(url, parts, form)) {
    Invalid("--valkey: expected a URL such as rediss://host:6379");
  }
  endpoint_.tls = parts[1].length() > 0;
  if (parts[2].length() > 0) user_ = PercentDecode(parts[2]);
  password_ = PercentDecode(parts[3]);
  endpoint_.host = parts[4].matched ? parts[4] : parts[5];
  if (parts[6].matched) endpoint_.port = std::stoi(parts[6]);
  database_ = parts[7];
}

ValkeyConnection ValkeyStore::Connect() {
  ValkeyConnection connection(endpoint_, received_);
  const std::string password = password_file_ ? password_file_->Secret() : password_;
  if (!password.empty()) connection.Run({"AUTH", user_, password});
  if (!database_.empty()) connection.Run({"SELECT", database_});
  return connection;
}

std::optional<ValkeyConnection> ValkeyStore::TakeIdle() {
  const std::scoped_lock lock(mutex_);
  if (idle_.empty()) return std::nullopt;
  ValkeyConnection connection = std::move(idle_.back());
  idle_.pop_back();
  return connection;
}

std::optional<std::string> ValkeyStore::Run(std::initializer_list<std::string_view> command) {
  const auto run_on = [&](ValkeyConnection connection) {
    std::optional<std::string> reply = connection.Run(command);
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(connection));
    return reply;
  };
  if (std::optional<ValkeyConnection> idle = TakeIdle()) {
    try {
      return run_on(std::move(*idle));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // Valkey may have restarted or closed it since. All our commands are safe to repeat.
    }
  }
  return run_on(Connect());
}

std::optional<std::string> ValkeyStore::Get(const Key& key) {
  return Run({"GET", ArtifactName(key)});
}

std::optional<std::string> ValkeyStore::Add(const Key& key, const std::string& value) {
  return Run({"SET", ArtifactName(key), value, "NX", "GET", "EX", kArtifactLifeSeconds});
}

bool ValkeyStore::Replace(const Key& key, const std::string& value) {
  return Run({"SET", ArtifactName(key), value, "EX", kArtifactLifeSeconds}).has_value();
}

bool ValkeyStore::Remove(const Key& key) { return Run({"DEL", ArtifactName(key)}) == "1"; }

bool ValkeyStore::Lease(const Key& key) {
  const std::string life = std::to_string(kLeaseLife.count());
  return Run({"EVAL", kLeaseScript, "1", LeaseName(key), holder_, life}) == "1";
}

void ValkeyStore::Release(const Key& key) {
  Run({"EVAL", kReleaseScript, "1", LeaseName(key), holder_});
}

}  // namespace kiln
