#pragma once

#include <mutex>
#include <vector>

#include "kiln/cache/secret_file.h"
#include "kiln/cache/store.h"
#include "kiln/cache/valkey_connection.h"

namespace kiln {

struct ValkeyOptions {
  std::string url;  // rediss://[USER[:PASSWORD]@]HOST[:PORT][/DATABASE]; redis:// has no TLS.
  std::string password_file;
  std::string ca_file;
  std::string cert_file;
  std::string key_file;
};

// The store that replicas share: one Valkey primary.
class ValkeyStore : public ArtifactStore {
 public:
  // Connects when first used. Throws kInvalid for a bad URL, and unless `insecure` for one without
  // TLS and a password.
  ValkeyStore(const ValkeyOptions& options, bool insecure);

  Origin origin() const override { return Origin::kShared; }
  uint64_t bytes_received() const override { return received_; }
  std::optional<std::string> Get(const Key& key) override;
  std::optional<std::string> Add(const Key& key, const std::string& value) override;
  bool Replace(const Key& key, const std::string& value) override;
  bool Remove(const Key& key) override;
  bool Lease(const Key& key) override;
  void Release(const Key& key) override;

 private:
  void ReadUrl(const std::string& url);
  ValkeyConnection Connect();
  std::optional<ValkeyConnection> TakeIdle();
  std::optional<std::string> Run(std::initializer_list<std::string_view> command);

  ValkeyEndpoint endpoint_;
  std::string user_ = "default";
  std::string password_;
  std::optional<SecretFile> password_file_;
  std::string database_;
  std::string holder_;  // Marks this process's leases.

  std::atomic<uint64_t> received_ = 0;
  std::mutex mutex_;
  std::vector<ValkeyConnection> idle_;
};

}  // namespace kiln
