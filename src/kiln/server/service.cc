#include "kiln/server/service.h"

#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/security/auth_context.h>

#include "kiln/rpc/transport.h"
#include "kiln/rpc/wire.h"
#include "kiln/server/batch.h"
#include "kiln/server/log.h"
#include "kiln/v1/compiler.grpc.pb.h"

namespace kiln::server {
namespace {

using grpc::ByteBuffer;
using grpc::CallbackServerContext;
using grpc::ServerUnaryReactor;

constexpr size_t kMaxClientName = 64;

grpc::Slice Flatten(const ByteBuffer& buffer) {
  grpc::Slice slice;
  if (!buffer.TrySingleSlice(&slice).ok() && !buffer.DumpToSingleSlice(&slice).ok()) {
    Invalid("the call has no request");
  }
  return slice;
}

std::string_view ViewOf(const grpc::Slice& slice) {
  return {reinterpret_cast<const char*>(slice.begin()), slice.size()};
}

// A slice of bytes that `owner` keeps alive.
grpc::Slice SliceOf(std::shared_ptr<const std::string> owner) {
  using Owner = decltype(owner);
  auto* held = new Owner(std::move(owner));
  const auto release = [](void* pointer) { delete static_cast<Owner*>(pointer); };
  return {const_cast<char*>((*held)->data()), (*held)->size(), release, held};
}

ByteBuffer ToBuffer(std::string bytes) {
  const grpc::Slice slice = SliceOf(std::make_shared<const std::string>(std::move(bytes)));
  return {&slice, 1};
}

// The entry goes last, and is not copied, so a thousand slow readers hold it once.
ByteBuffer ToBuffer(const google::protobuf::Message& message, int field, const EntryPtr& entry) {
  std::array<uint8_t, 11> prefix{static_cast<uint8_t>(field << 3 | 2)};
  uint8_t* end = google::protobuf::io::CodedOutputStream::WriteVarint64ToArray(
      entry->artifact.size(), &prefix[1]);
  const std::array slices{grpc::Slice(message.SerializeAsString().append(prefix.data(), end)),
                          SliceOf({entry, &entry->artifact})};
  return {slices.data(), slices.size()};
}

ByteBuffer ToBuffer(const FrontDesk::Served& served) {
  v1::CompileResponse message;
  served.Describe(message);
  return ToBuffer(message, v1::CompileResponse::kArtifactFieldNumber, served.found.entry);
}

template <typename Message>
Message Parse(const ByteBuffer& request) {
  Message message;
  rpc::ParseWithinLimits(ViewOf(Flatten(request)), message);
  return message;
}

std::optional<std::string_view> HeaderOf(const CallbackServerContext& context, const char* name) {
  const auto header = context.client_metadata().find(name);
  if (header == context.client_metadata().end()) return std::nullopt;
  return std::string_view(header->second.data(), header->second.size());
}

bool Warms(const CallbackServerContext& context) {
  return HeaderOf(context, rpc::kWarmHeader) == "1";
}

v1::ListOpsResponse DescribeOps() {
  v1::ListOpsResponse response;
  for (const PrimitiveOpDescriptor& op : AllOps()) {
    v1::OpDescriptor& row = *response.add_ops();
    row.set_name(op.name);
    if (op.has_tag) row.set_tag(TagOf(op.kind));
    row.set_category(NameOf(op.category));
    row.set_dtype_policy(NameOf(op.dtype_policy));
    row.set_min_inputs(op.min_inputs);
    if (op.max_inputs != kVariadic) row.set_max_inputs(op.max_inputs);
    row.set_host_only(op.host_only);
    row.set_summary(op.summary);
    for (int i = 0; i < kTensorDTypeCount; ++i) {
      if (op.dtypes.Contains(static_cast<DType>(i))) row.add_dtypes(kDTypes[i].name);
    }
    for (int i = 0; i < kAttributeCount; ++i) {
      const auto attribute = static_cast<Attribute>(i);
      if (op.required.Contains(attribute)) row.add_required_attributes(NameOf(attribute));
      if (op.optional.Contains(attribute)) row.add_optional_attributes(NameOf(attribute));
    }
  }
  return response;
}

class BatchReactor : public grpc::ServerWriteReactor<ByteBuffer>, private Batch {
 public:
  BatchReactor(FrontDesk& desk, Pacer& pacer, bool warm) : Batch(desk, pacer, warm) {}

  void Run(Caller caller, const ByteBuffer& request) {
    request_ = Flatten(request);
    Start(std::move(caller), rpc::SplitBatch(ViewOf(request_)));
  }

 private:
  void Send(std::string message) override {
    message_ = ToBuffer(std::move(message));
    StartWrite(&message_);
  }
  void Close() override { Finish(grpc::Status::OK); }
  void OnWriteDone(bool ok) override { OnSent(ok); }
  void OnDone() override { delete this; }

  grpc::Slice request_;
  ByteBuffer message_;
};

using Generated = v1::Compiler;
using RawTraceService =
    Generated::WithRawCallbackMethod_ClaimTrace<Generated::WithRawCallbackMethod_PutTrace<
        Generated::WithRawCallbackMethod_GiveUpTrace<Generated::Service>>>;
using RawService = Generated::WithRawCallbackMethod_Compile<
    Generated::WithRawCallbackMethod_CompileBatch<Generated::WithRawCallbackMethod_Explain<
        Generated::WithRawCallbackMethod_ListOps<Generated::WithRawCallbackMethod_Purge<
            Generated::WithRawCallbackMethod_Join<RawTraceService>>>>>>;

class Service : public RawService {
 public:
  Service(const Gatekeeper& gatekeeper, FrontDesk& desk, Cache& cache, JobBuilds& jobs,
          TraceDesk& traces, Telemetry& telemetry)
      : gatekeeper_(gatekeeper),
        desk_(desk),
        cache_(cache),
        jobs_(jobs),
        traces_(traces),
        telemetry_(telemetry) {}

  ServerUnaryReactor* Compile(CallbackServerContext* context, const ByteBuffer* request,
                              ByteBuffer* response) override {
    ServerUnaryReactor* reactor = context->DefaultReactor();
    return Admit(*context, reactor, [&](const Caller& caller) {
      auto bytes = std::make_shared<grpc::Slice>(Flatten(*request));
      const std::string_view view = ViewOf(*bytes);
      auto done = [bytes = std::move(bytes), reactor, response](const FrontDesk::Answer& answer) {
        if (const Error* error = std::get_if<Error>(&answer)) return Refuse(reactor, *error);
        *response = ToBuffer(std::get<FrontDesk::Served>(answer));
        reactor->Finish(grpc::Status::OK);
      };
      desk_.Compile(view, caller, Warms(*context), std::move(done));
    });
  }

  grpc::ServerWriteReactor<ByteBuffer>* CompileBatch(CallbackServerContext* context,
                                                     const ByteBuffer* request) override {
    auto* reactor = new BatchReactor(desk_, pacer_, Warms(*context));
    return Admit(*context, reactor, [&](const Caller& caller) { reactor->Run(caller, *request); });
  }

  ServerUnaryReactor* Explain(CallbackServerContext* context, const ByteBuffer* request,
                              ByteBuffer* response) override {
    ServerUnaryReactor* reactor = context->DefaultReactor();
    return Admit(*context, reactor, [&](const Caller& caller) {
      const auto done = [reactor, response](const Pipeline::Answer& answer) {
        if (const Error* error = std::get_if<Error>(&answer)) return Refuse(reactor, *error);
        v1::ExplainResponse message;
        message.set_text(std::get<WorkerReply>(answer).payload);
        Reply(reactor, response, message);
      };
      desk_.Explain(ViewOf(Flatten(*request)), caller, done);
    });
  }

  ServerUnaryReactor* ListOps(CallbackServerContext* context, const ByteBuffer* /*request*/,
                              ByteBuffer* response) override {
    ServerUnaryReactor* reactor = context->DefaultReactor();
    return Admit(*context, reactor,
                 [&](const Caller&) { Reply(reactor, response, DescribeOps()); });
  }

  ServerUnaryReactor* Purge(CallbackServerContext* context, const ByteBuffer* request,
                            ByteBuffer* response) override {
    ServerUnaryReactor* reactor = context->DefaultReactor();
    return Admit(*context, reactor, [&](const Caller& caller) {
      gatekeeper_.CheckOperator(caller.team, context->peer());
      PurgeAsAsked(Parse<v1::PurgeRequest>(*request), *context, caller,
                   [reactor, response](const Purged& purged) {
                     if (const Error* error = std::get_if<Error>(&purged))
                       return Refuse(reactor, *error);
                     v1::PurgeResponse message;
                     for (const Origin origin : std::get<std::vector<Origin>>(purged)) {
                       message.add_removed_from(static_cast<v1::Origin>(origin));
                     }
                     Reply(reactor, response, message);
                   });
    });
  }

  ServerUnaryReactor* Join(CallbackServerContext* context, const ByteBuffer* request,
                           ByteBuffer* response) override {
    ServerUnaryReactor* reactor = context->DefaultReactor();
    return Admit(*context, reactor, [&](const Caller& caller) {
      jobs_.Join(caller.team, Parse<v1::JoinRequest>(*request),
                 std::bind_front(Reply, reactor, response));
    });
  }

  ServerUnaryReactor* ClaimTrace(CallbackServerContext* context, const ByteBuffer* request,
                                 ByteBuffer* response) override {
    ServerUnaryReactor* reactor = context->DefaultReactor();
    return Admit(*context, reactor, [&](const Caller& caller) {
      const auto done = [reactor, response](const TraceDesk::Claimed& claimed) {
        if (const Error* error = std::get_if<Error>(&claimed)) return Refuse(reactor, *error);
        const auto& [message, trace] = std::get<TraceDesk::Answer>(claimed);
        if (!trace) return Reply(reactor, response, message);
        *response = ToBuffer(message, v1::ClaimTraceResponse::kTraceFieldNumber, trace);
        reactor->Finish(grpc::Status::OK);
      };
      traces_.Claim(OwnerOf(*context), caller, Parse<v1::ClaimTraceRequest>(*request), done);
    });
  }

  ServerUnaryReactor* PutTrace(CallbackServerContext* context, const ByteBuffer* request,
                               ByteBuffer* response) override {
    ServerUnaryReactor* reactor = context->DefaultReactor();
    return Admit(*context, reactor, [&](const Caller& caller) {
      traces_.Put(OwnerOf(*context), caller, Parse<v1::PutTraceRequest>(*request),
                  std::bind_front(Reply, reactor, response));
    });
  }

  ServerUnaryReactor* GiveUpTrace(CallbackServerContext* context, const ByteBuffer* request,
                                  ByteBuffer* response) override {
    ServerUnaryReactor* reactor = context->DefaultReactor();
    return Admit(*context, reactor, [&](const Caller& caller) {
      traces_.GiveUp(OwnerOf(*context), caller, Parse<v1::GiveUpTraceRequest>(*request),
                     std::bind_front(Reply, reactor, response));
    });
  }

 private:
  Digest OwnerOf(const CallbackServerContext& context) const {
    return gatekeeper_.OwnerOf(HeaderOf(context, rpc::kAuthorizationHeader),
                               context.auth_context().get(), context.peer());
  }

  void PurgeAsAsked(const v1::PurgeRequest& asked, const CallbackServerContext& context,
                    const Caller& caller, const std::function<void(const Purged&)>& done) {
    if (!asked.trace_owner().empty()) {
      const Digest owner = ParseKey(asked.trace_owner());
      const auto key = asked.key().empty() ? std::nullopt : std::optional(ParseKey(asked.key()));
      Log(Level::kInfo, "purge",
          {{"key", asked.key()}, {"owner", asked.trace_owner()}, {"team", caller.team}});
      return traces_.cache().Purge({owner}, key, done);
    }
    const Key key = ParseKey(asked.key());
    Log(Level::kInfo, "purge", {{"key", ToHex(key)}, {"team", caller.team}});
    std::vector<Digest> owners = gatekeeper_.KnownOwners();
    owners.push_back(OwnerOf(context));
    traces_.cache().Purge(std::move(owners), key, [this, key, done](const Purged& traces) {
      cache_.Purge(key, [traces, done](const Purged& kernels) {
        PurgeTally tally;
        tally.Add(kernels);
        tally.Add(traces);
        done(tally.result());
      });
    });
  }

  template <typename Reactor>
  static void Refuse(Reactor* reactor, const Error& error) {
    reactor->Finish(rpc::ToStatus(error));
  }

  static void Reply(ServerUnaryReactor* reactor, ByteBuffer* response,
                    const google::protobuf::Message& message) {
    *response = ToBuffer(message.SerializeAsString());
    reactor->Finish(grpc::Status::OK);
  }

  template <typename Reactor, typename Begin>
  Reactor* Admit(const CallbackServerContext& context, Reactor* reactor, const Begin& begin) {
    Caller caller{.has_left = [&context] { return context.IsCancelled(); }};
    try {
      caller.team = gatekeeper_.checks_callers()
                        ? gatekeeper_.TeamOf(HeaderOf(context, rpc::kAuthorizationHeader),
                                             context.auth_context().get())
                        : Gatekeeper::kDefaultTeam;
      const auto name = HeaderOf(context, rpc::kClientHeader);
      caller.client = name ? std::string(name->substr(0, kMaxClientName)) : context.peer();
      begin(caller);
    } catch (const Error& error) {
      telemetry_.OnFailure(caller.team, error);
      Refuse(reactor, error);
    }
    return reactor;
  }

  const Gatekeeper& gatekeeper_;
  FrontDesk& desk_;
  Cache& cache_;
  JobBuilds& jobs_;
  TraceDesk& traces_;
  Telemetry& telemetry_;
  Pacer pacer_{Batch::kTurn};
};

}  // namespace

std::shared_ptr<grpc::Service> MakeService(const Gatekeeper& gatekeeper, FrontDesk& desk,
                                           Cache& cache, JobBuilds& jobs, TraceDesk& traces,
                                           Telemetry& telemetry) {
  return std::make_shared<Service>(gatekeeper, desk, cache, jobs, traces, telemetry);
}

}  // namespace kiln::server
