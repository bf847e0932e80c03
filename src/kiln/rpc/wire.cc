#include "kiln/rpc/wire.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/message.h>
#include <google/protobuf/unknown_field_set.h>

#include <array>

#include "kiln/base/error.h"
#include "kiln/graph/size_limits.h"

namespace kiln::rpc {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;

// Room for 100,000 nodes that each have a symbolic shape of several axes.
constexpr size_t kMaxDelimitedFields = 3'000'000;

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

[[noreturn]] void Malformed() { Invalid("the request is not a well-formed Protobuf message"); }

// Calls visit(number, payload) for each field. Only a length-delimited one has a payload.
template <typename Visit>
void ForEachField(std::string_view bytes, const Visit& visit) {
  const auto size = static_cast<int>(bytes.size());
  google::protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t*>(bytes.data()),
                                                size);
  while (stream.CurrentPosition() < size) {
    const uint32_t tag = stream.ReadTag();
    const uint32_t type = tag & 7;
    uint64_t value = 0;
    if (type == kVarint || type == kDelimited) {
      if (tag == 0 || !stream.ReadVarint64(&value)) Malformed();
    } else if ((type != kFixed64 && type != kFixed32) || !stream.Skip(type == kFixed64 ? 8 : 4)) {
      Malformed();
    }
    std::optional<std::string_view> payload;
    if (type == kDelimited) {
      payload = bytes.substr(stream.CurrentPosition(), value);
      if (payload->size() != value || !stream.Skip(static_cast<int>(value))) Malformed();
    }
    visit(static_cast<int>(tag >> 3), payload);
  }
}

class Inspector {
 public:
  // Our messages do not contain themselves, so the schema bounds the depth.
  void Inspect(std::string_view bytes, const Descriptor& type) {
    std::vector<size_t> counts;
    ForEachField(bytes, [&](int number, std::optional<std::string_view> payload) {
      const FieldDescriptor* field = type.FindFieldByNumber(number);
      if (field == nullptr) {
        Invalid("{} has no field {}; {}", type.full_name(), number, kNewerClientHint);
      }
      if (!payload) return;
      if (++fields_ > kMaxDelimitedFields) {
        Invalid("the request is past the limit of {} fields", kMaxDelimitedFields);
      }
      // Only a long message can hold too many, and most are short.
      if (field->is_repeated() && bytes.size() > kMaxNodes) {
        counts.resize(type.field_count());
        if (++counts[field->index()] > kMaxNodes) {
          Invalid("{} is past the limit of {} entries", field->full_name(), kMaxNodes);
        }
      }
      if (field->message_type() != nullptr) Inspect(*payload, *field->message_type());
    });
  }

 private:
  size_t fields_ = 0;
};

}  // namespace

void ParseWithinLimits(std::string_view bytes, google::protobuf::Message& message) {
  Inspector().Inspect(bytes, *message.GetDescriptor());
  if (!message.ParseFromString(bytes)) Malformed();
}

std::vector<std::string_view> SplitBatch(std::string_view bytes) {
  std::vector<std::string_view> requests;
  ForEachField(bytes, [&](int number, std::optional<std::string_view> payload) {
    if (number != 1 || !payload) Malformed();
    if (requests.size() == kMaxNodes)
      Invalid("the batch is past the limit of {} graphs", kMaxNodes);
    requests.push_back(*payload);
  });
  return requests;
}

// Serialized messages that follow each other read as one, with their repeated fields joined.
void AppendToBatch(std::string_view request, std::string& batch) {
  google::protobuf::UnknownFieldSet fields;
  fields.AddLengthDelimited(1, request);
  std::string framed;
  KILN_CHECK(fields.SerializeToString(&framed));
  batch += framed;
}

}  // namespace kiln::rpc
