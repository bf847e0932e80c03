#pragma once

#include <cstddef>
#include <cstdint>

// The part of XLA's stable FFI ABI, version 0.3, that the handlers use. Its header comes only with
// jaxlib, which kiln is not built beside. Each struct lists a prefix of XLA's fields.
namespace kiln::python::xla {

struct Extension;

struct Header {
  size_t size;
  Extension* extension = nullptr;
};

struct Version {
  Header header{sizeof(Version)};
  int major = 0;
  int minor = 3;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

// With one of this kind, XLA asks about the handler and runs nothing.
inline constexpr int kMetadataExtension = 1;

struct Extension {
  size_t size;
  int kind;
  Extension* next;
  Metadata* metadata;
};

struct Buffer {
  Header header;
  int dtype;
  void* data;
  int64_t rank;
  int64_t* shape;
};

struct Buffers {
  Header header;
  int64_t count;
  int* kinds;
  Buffer** buffers;
};

struct String {
  const char* data;
  size_t size;
};

inline constexpr int kStringAttribute = 4;

struct Attributes {
  Header header;
  int64_t count;
  int* kinds;
  String** names;
  void** values;
};

struct Error;
struct Context;

enum Status : int {  // NOLINT(performance-enum-size)
  kInvalidArgument = 3,
  kOutOfRange = 11,
  kInternal = 13,
};

struct CreateError {
  Header header{sizeof(CreateError)};
  const char* message;
  Status status;
};

struct GetStream {
  Header header{sizeof(GetStream)};
  Context* context;
  void* stream = nullptr;
};

struct GetDevice {
  Header header{sizeof(GetDevice)};
  Context* context;
  int32_t ordinal = 0;
};

// NOLINTBEGIN(modernize-avoid-c-arrays)
struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*create_error)(CreateError*);
  const void* unused_before[3];
  Error* (*get_stream)(GetStream*);
  const void* unused_after[12];
  Error* (*get_device)(GetDevice*);
};
// NOLINTEND(modernize-avoid-c-arrays)

struct CallFrame {
  Header header;
  const Api* api;
  Context* context;
  int stage;
  Buffers arguments;
  Buffers results;
  Attributes attributes;
};

}  // namespace kiln::python::xla
