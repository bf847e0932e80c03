#include "kiln/cache/entry.h"

#include <charconv>

#include "kiln/base/error.h"

namespace kiln {
namespace {

constexpr std::string_view kMagic = "kiln-e1\n";
constexpr size_t kHeaderBytes = kMagic.size() + sizeof(Digest);

std::string HeaderOf(const Entry& entry) {
  const Digest seal = Sha256(std::string(BytesOf(entry.key)).append(BytesOf(entry.digest)));
  return std::string(kMagic).append(BytesOf(seal));
}

}  // namespace

Key KeyParts::ToKey() const {
  return Sha256(Format("{}\n{}\n{}\n", ToHex(graph), target.ToString(), fingerprint));
}

Key ParseKey(std::string_view hex) {
  Key key{};
  bool valid = hex.size() == 2 * key.size();
  for (size_t i = 0; valid && i < key.size(); ++i) {
    const char* digits = hex.data() + 2 * i;
    valid = std::from_chars(digits, digits + 2, key[i], 16).ptr == digits + 2;
  }
  if (!valid) Invalid("{} is not a key: give all of its {} hex digits", Quote(hex), 2 * key.size());
  return key;
}

EntryPtr MakeEntry(const Key& key, std::string artifact) {
  const Digest digest = Sha256(artifact);
  return std::make_shared<const Entry>(Entry{key, digest, std::move(artifact)});
}

std::string Encode(const Entry& entry) { return HeaderOf(entry) + entry.artifact; }

EntryPtr Decode(const Key& key, std::string bytes) {
  const std::string header = bytes.substr(0, kHeaderBytes);
  bytes.erase(0, kHeaderBytes);
  EntryPtr entry = MakeEntry(key, std::move(bytes));
  return header == HeaderOf(*entry) ? entry : nullptr;
}

}  // namespace kiln
