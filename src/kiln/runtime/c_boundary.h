#pragma once

#include <span>
#include <string>

#include "kiln/base/error.h"
#include "kiln/runtime/kiln.h"

// What every function of the C API does with its arguments and its failures.
namespace kiln::c {

static_assert(KILN_INVALID == static_cast<int>(ErrorCode::kInvalid));
static_assert(KILN_FAULT == static_cast<int>(ErrorCode::kFault));
static_assert(KILN_INCOMPATIBLE == static_cast<int>(ErrorCode::kIncompatible));
static_assert(KILN_BUSY == static_cast<int>(ErrorCode::kBusy));
static_assert(KILN_UNAVAILABLE == static_cast<int>(ErrorCode::kUnavailable));
static_assert(KILN_DENIED == static_cast<int>(ErrorCode::kDenied));
static_assert(KILN_INTERNAL == static_cast<int>(ErrorCode::kInternal));

inline thread_local std::string last_error;

KilnStatus Guard(auto body) noexcept {
  try {
    body();
    return KILN_OK;
  } catch (const Error& error) {
    last_error = error.what();
    return static_cast<KilnStatus>(error.code());
  } catch (const std::exception& error) {
    last_error = error.what();
    return KILN_INTERNAL;
  }
}

template <typename T>
T& Required(T* pointer, const char* name) {
  if (pointer == nullptr) Invalid("{} is null", name);
  return *pointer;
}

template <typename T>
std::span<T> ListOf(T* items, size_t count, const char* name) {
  return {count == 0 ? nullptr : &Required(items, name), count};
}

inline std::string_view BytesOf(const void* data, size_t size, const char* name) {
  return {ListOf(static_cast<const char*>(data), size, name).data(), size};
}

}  // namespace kiln::c
