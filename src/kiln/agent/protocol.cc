#include "kiln/agent/protocol.h"

#include <nlohmann/json.hpp>

template <typename T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& to, const std::optional<T>& from) { to = from ? json(*from) : json(); }
  static void from_json(const json& from, std::optional<T>& to) {
    to = from.is_null() ? std::nullopt : std::optional(from.get<T>());
  }
};

namespace kiln::agent {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Example, dtype, shape, strides, varying)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Job, format, examples, bind)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Request, verb, jobs, target, server, cache, wrt, passes, ir,
                                   code, picture, trace_key, claim, artifact_abi, builds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Answer, key, origin, fingerprint, fallbacks, inputs, outputs,
                                   builds, trouble, leased)

namespace {

using nlohmann::json;

// Changes with the fields above. A refusal keeps its form, so that any version can read one.
constexpr int kVersion = 3;

std::string Dump(const json& header) {
  return header.dump(-1, ' ', false, json::error_handler_t::replace);
}

}  // namespace

std::string EncodeHeader(const Request& request) {
  json header = request;
  header["version"] = kVersion;
  return Dump(header);
}

Request DecodeRequest(const Message& message) {
  const json header = json::parse(message.at(0));
  if (header.value("version", 0) != kVersion) {
    Fail(ErrorCode::kIncompatible,
         "the kiln program is of another version than its caller: check KILN_PROGRAM");
  }
  Request request = header;
  KILN_CHECK(request.jobs.size() + 1 == message.size());
  for (size_t i = 0; i < request.jobs.size(); ++i) request.jobs[i].bytes = message[i + 1];
  return request;
}

Message Encode(Reply reply) {
  json header;
  Message message(2);
  if (auto* answer = std::get_if<Answer>(&reply.outcome)) {
    header = *answer;
    message[1] = std::move(answer->payload);
  } else {
    const Error& error = std::get<Error>(reply.outcome);
    header = {{"error", error.code()}, {"message", error.what()}};
  }
  header["index"] = reply.job;
  message[0] = Dump(header);
  return message;
}

Reply DecodeReply(Message message) {
  const json header = json::parse(message.at(0));
  const size_t job = header.at("index");
  if (header.contains("error")) return {job, Error(header.at("error"), header.at("message"))};
  Answer answer = header;
  answer.payload = std::move(message.at(1));
  return {job, std::move(answer)};
}

}  // namespace kiln::agent
