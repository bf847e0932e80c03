#include "kiln/server/service.h"

#include <grpcpp/security/auth_context.h>

#include "kiln/rpc/transport.h"
#include "kiln/rpc/wire.h"
#include "kiln/server/batch.h"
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

ByteBuffer ToBuffer(std::string bytes) {
  auto* owner = new std::string(std::move(bytes));
  const auto release = [](void* text) { delete static_cast<std::string*>(text); };
  const grpc::Slice slice(owner->data(), owner->size(), release, owner);
  return {&slice, 1};
}

std::optional<std::string_view> HeaderOf(const CallbackServerContext& context, const char* name) {
  const auto header = context.client_metadata().find(name);
  if (header == context.client_metadata().end()) return std::nullopt;
  return std::string_view(header->second.data(), header->second.size());
}

std::string ClientOf(const CallbackServerContext& context) {
  const auto name = HeaderOf(context, rpc::kClientHeader);
  return name ? std::string(name->substr(0, kMaxClientName)) : context.peer();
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
  BatchReactor(FrontDesk& desk, Pacer& pacer, std::string client)
      : Batch(desk, pacer, std::move(client)) {}

  void Run(const ByteBuffer& request) {
    request_ = Flatten(request);
    Start(rpc::SplitBatch(ViewOf(request_)));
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
using RawService = Generated::WithRawCallbackMethod_Compile<
    Generated::WithRawCallbackMethod_CompileBatch<Generated::WithRawCallbackMethod_Explain<
        Generated::WithRawCallbackMethod_ListOps<Generated::Service>>>>;

class Service : public RawService {
 public:
  Service(FrontDesk& desk, Telemetry& telemetry, const TokenFile* tokens)
      : desk_(desk), telemetry_(telemetry), tokens_(tokens) {}

  ServerUnaryReactor* Compile(CallbackServerContext* context, const ByteBuffer* request,
                              ByteBuffer* response) override {
    ServerUnaryReactor* reactor = context->DefaultReactor();
    return Admit(*context, reactor, [&] {
      const auto bytes = std::make_shared<grpc::Slice>(Flatten(*request));
      const auto done = [bytes, reactor, response](const FrontDesk::Answer& answer) {
        if (const Error* error = std::get_if<Error>(&answer)) return Refuse(reactor, *error);
        v1::CompileResponse message;
        std::get<FrontDesk::Served>(answer).WriteTo(message);
        Reply(reactor, response, message);
      };
      desk_.Compile(ViewOf(*bytes), ClientOf(*context), done);
    });
  }

  grpc::ServerWriteReactor<ByteBuffer>* CompileBatch(CallbackServerContext* context,
                                                     const ByteBuffer* request) override {
    auto* reactor = new BatchReactor(desk_, pacer_, ClientOf(*context));
    return Admit(*context, reactor, [&] { reactor->Run(*request); });
  }

  ServerUnaryReactor* Explain(CallbackServerContext* context, const ByteBuffer* request,
                              ByteBuffer* response) override {
    ServerUnaryReactor* reactor = context->DefaultReactor();
    return Admit(*context, reactor, [&] {
      const auto bytes = std::make_shared<grpc::Slice>(Flatten(*request));
      const auto done = [bytes, reactor, response](const Pipeline::Answer& answer) {
        if (const Error* error = std::get_if<Error>(&answer)) return Refuse(reactor, *error);
        v1::ExplainResponse message;
        message.set_text(std::get<WorkerReply>(answer).payload);
        Reply(reactor, response, message);
      };
      desk_.Explain(ViewOf(*bytes), ClientOf(*context), done);
    });
  }

  ServerUnaryReactor* ListOps(CallbackServerContext* context, const ByteBuffer* /*request*/,
                              ByteBuffer* response) override {
    ServerUnaryReactor* reactor = context->DefaultReactor();
    return Admit(*context, reactor, [&] { Reply(reactor, response, DescribeOps()); });
  }

 private:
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
    try {
      Authenticate(context);
      begin();
    } catch (const Error& error) {
      telemetry_.OnFailure(error);
      Refuse(reactor, error);
    }
    return reactor;
  }

  // Without tokens, the handshake or the socket's permissions have already decided.
  void Authenticate(const CallbackServerContext& context) {
    if (!tokens_) return;
    const auto presented = HeaderOf(context, rpc::kAuthorizationHeader);
    if (!presented) {
      // The handshake verifies any certificate that it is shown.
      const auto tls = context.auth_context();
      if (tls && !tls->FindPropertyValues("x509_pem_cert").empty()) return;
      Fail(ErrorCode::kDenied, "it needs a token; pass --token-file");
    }
    tokens_->NameOf(
        presented->substr(presented->starts_with(rpc::kBearer) ? rpc::kBearer.size() : 0));
  }

  FrontDesk& desk_;
  Telemetry& telemetry_;
  const TokenFile* tokens_;
  Pacer pacer_{Batch::kTurn};
};

}  // namespace

std::shared_ptr<grpc::Service> MakeService(FrontDesk& desk, Telemetry& telemetry,
                                           const TokenFile* tokens) {
  return std::make_shared<Service>(desk, telemetry, tokens);
}

}  // namespace kiln::server
