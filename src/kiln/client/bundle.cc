#include "kiln/client/bundle.h"

#include <cerrno>
#include <cstring>
#include <fstream>

#include "kiln/cache/entry.h"
#include "kiln/runtime/artifact.h"
#include "kiln/v1/compiler.pb.h"

namespace kiln {

Bundle::Bundle(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) Invalid("cannot read the bundle {}: {}", Quote(path), std::strerror(errno));
  v1::Bundle bundle;
  v1::Bundle::Contents contents;
  if (!bundle.ParseFromIstream(&file) || BytesOf(Sha256(bundle.contents())) != bundle.sha256() ||
      !contents.ParseFromString(bundle.contents())) {
    Invalid("{} is not a bundle, or is damaged or cut short", Quote(path));
  }
  if (contents.artifact_abi() != kArtifactAbi) {
    Fail(ErrorCode::kIncompatible,
         "the bundle {} has artifact ABI {}, but this kiln loads ABI {}: export it again",
         Quote(path), contents.artifact_abi(), kArtifactAbi);
  }
  for (v1::Bundle::Kernel& kernel : *contents.mutable_kernels()) {
    kernels_[{kernel.graph_hash(), kernel.target()}] = {
        std::make_shared<const std::string>(std::move(*kernel.mutable_artifact())), kernel.key(),
        Origin::kDisk, kernel.fingerprint()};
  }
}

void Bundle::Add(const Digest& graph, const Target& target, Compiled compiled) {
  kernels_[{ToHex(graph), target.ToString()}] = std::move(compiled);
}

std::optional<Compiled> Bundle::Find(const Digest& graph, Target target) const {
  for (; target.level > 0; --target.level) {
    const auto found = kernels_.find({ToHex(graph), target.ToString()});
    if (found != kernels_.end()) return found->second;
    if (target.is_cuda()) break;
  }
  return std::nullopt;
}

void Bundle::WriteTo(std::ostream& stream) const {
  v1::Bundle::Contents contents;
  contents.set_artifact_abi(kArtifactAbi);
  for (const auto& [name, compiled] : kernels_) {
    v1::Bundle::Kernel& kernel = *contents.add_kernels();
    kernel.set_graph_hash(name.first);
    kernel.set_target(name.second);
    kernel.set_key(compiled.key);
    kernel.set_fingerprint(compiled.fingerprint);
    kernel.set_artifact(*compiled.artifact);
  }
  v1::Bundle bundle;
  if (!contents.SerializeToString(bundle.mutable_contents())) {
    Invalid("the bundle is past the limit of 2 GiB");
  }
  bundle.set_sha256(BytesOf(Sha256(bundle.contents())));
  if (!bundle.SerializeToOstream(&stream)) stream.setstate(std::ios::failbit);
}

}  // namespace kiln
