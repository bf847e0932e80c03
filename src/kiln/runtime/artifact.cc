#include "kiln/runtime/artifact.h"

#include <vector>

#include "artifact_generated.h"
#include "kiln/base/error.h"

namespace kiln {
namespace {

using flatbuffers::FlatBufferBuilder;
using flatbuffers::Offset;

// Each type of plan.h has a Write and a Read.
class Writer {
 public:
  explicit Writer(FlatBufferBuilder& builder) : builder_(builder) {}

  static uint8_t Byte(auto enumerator) { return static_cast<uint8_t>(enumerator); }

  auto Write(const std::string& text) { return builder_.CreateString(text); }
  auto Write(const std::vector<uint32_t>& values) { return builder_.CreateVector(values); }

  template <typename T>
  auto Write(const std::vector<T>& items) {
    std::vector<decltype(Write(items.front()))> written;
    written.reserve(items.size());
    for (const T& item : items) written.push_back(Write(item));
    if constexpr (requires { written.front().IsNull(); }) {
      return builder_.CreateVector(written);
    } else {
      return builder_.CreateVectorOfStructs(written);
    }
  }

  static flat::SymbolBinding Write(const SymbolBinding& b) {
    return {b.unit, b.symbol, b.index, b.axis, Byte(b.kind)};
  }
  static flat::Formula Write(const Formula& f) { return {f.a, f.b, Byte(f.op)}; }
  static flat::ScalarSpec Write(const ScalarSpec& s) { return {s.slot, Byte(s.dtype)}; }
  static flat::Argument Write(const Argument& a) { return {a.index, Byte(a.kind)}; }
  static flat::Alias Write(const Plan::Alias& a) { return {a.output, a.input}; }

  Offset<flat::TensorSpec> Write(const TensorSpec& t) {
    return flat::CreateTensorSpec(builder_, Byte(t.dtype), Write(t.shape), Write(t.strides),
                                  t.alignment);
  }
  Offset<flat::Requirement> Write(const Requirement& r) {
    return flat::CreateRequirement(builder_, r.value, Write(r.message));
  }
  Offset<flat::TensorMap> Write(const TensorMap& m) {
    return flat::CreateTensorMap(builder_, m.argument, m.element_bytes, Write(m.shape),
                                 Write(m.strides), m.box_rows);
  }
  Offset<flat::Step> Write(const Step& s) {
    return flat::CreateStep(builder_, Byte(s.kind), s.count, s.kernel, Write(s.arguments),
                            s.body_steps, s.work, s.thread_scratch, Write(s.tensor_maps));
  }
  Offset<flat::Plan> Write(const Plan& p) {
    return flat::CreatePlan(builder_, p.symbol_count, Write(p.bindings), Write(p.formulas),
                            Write(p.requirements), Write(p.inputs), Write(p.outputs),
                            p.scalar_count, Write(p.scalars), p.scratch_bytes, Write(p.steps),
                            Write(p.faults), Write(p.aliases));
  }
  Offset<flat::Import> Write(const HostImage::Import& i) {
    return flat::CreateImport(builder_, Write(i.name), i.offset);
  }
  Offset<flat::HostImage> Write(const HostImage& h) {
    return flat::CreateHostImage(builder_, Write(h.bytes), Write(h.entries), Write(h.imports));
  }
  Offset<flat::CudaModule> Write(const CudaModule& m) {
    return flat::CreateCudaModule(builder_, Write(m.cubin), Write(m.ptx));
  }
  Offset<flat::CudaKernel> Write(const CudaKernel& k) {
    return flat::CreateCudaKernel(builder_, k.module, Write(k.name), k.threads, k.shared_bytes);
  }
  Offset<flat::Contents> Write(const Artifact& a) {
    return flat::CreateContents(builder_, Write(a.target.ToString()), Write(a.plan), Write(a.host),
                                Write(a.cuda_modules), Write(a.cuda_kernels));
  }

 private:
  FlatBufferBuilder& builder_;
};

struct Reader {
  static uint32_t Read(uint32_t value) { return value; }
  static std::string Read(const flatbuffers::String* text) { return text->str(); }

  template <typename T>
  static auto Read(const flatbuffers::Vector<T>* items) {
    // The verifier aligns a vector's length, but not its 8-byte elements.
    constexpr size_t kAlignment = alignof(std::remove_pointer_t<T>);
    if (!items->empty() && reinterpret_cast<uintptr_t>(items->Data()) % kAlignment != 0) {
      Invalid("the artifact is damaged: a list is misaligned");
    }
    std::vector<decltype(Read(items->Get(0)))> result;
    result.reserve(items->size());
    for (const auto item : *items) result.push_back(Read(item));
    return result;
  }

  static SymbolBinding Read(const flat::SymbolBinding* b) {
    return {SymbolBinding::Kind{b->kind()}, b->symbol(), b->index(), b->axis(), b->unit()};
  }
  static Formula Read(const flat::Formula* f) { return {Formula::Op{f->op()}, f->a(), f->b()}; }
  static ScalarSpec Read(const flat::ScalarSpec* s) { return {s->slot(), DType{s->dtype()}}; }
  static Argument Read(const flat::Argument* a) { return {Argument::Kind{a->kind()}, a->index()}; }
  static Plan::Alias Read(const flat::Alias* a) { return {a->output(), a->input()}; }

  static TensorSpec Read(const flat::TensorSpec* t) {
    return {DType{t->dtype()}, Read(t->shape()), Read(t->strides()), t->alignment()};
  }
  static Requirement Read(const flat::Requirement* r) { return {r->value(), Read(r->message())}; }
  static TensorMap Read(const flat::TensorMap* m) {
    return {m->argument(), m->element_bytes(), Read(m->shape()), Read(m->strides()), m->box_rows()};
  }
  static Step Read(const flat::Step* s) {
    return {Step::Kind{s->kind()}, s->count(), s->kernel(),         Read(s->arguments()),
            s->body_steps(),       s->work(),  s->thread_scratch(), Read(s->tensor_maps())};
  }
  static Plan Read(const flat::Plan* p) {
    return {.symbol_count = p->symbol_count(),
            .bindings = Read(p->bindings()),
            .formulas = Read(p->formulas()),
            .requirements = Read(p->requirements()),
            .inputs = Read(p->inputs()),
            .outputs = Read(p->outputs()),
            .scalar_count = p->scalar_count(),
            .scalars = Read(p->scalars()),
            .scratch_bytes = p->scratch_bytes(),
            .steps = Read(p->steps()),
            .faults = Read(p->faults()),
            .aliases = Read(p->aliases())};
  }
  static HostImage::Import Read(const flat::Import* i) { return {Read(i->name()), i->offset()}; }
  static HostImage Read(const flat::HostImage* h) {
    return {Read(h->bytes()), Read(h->entries()), Read(h->imports())};
  }
  static CudaModule Read(const flat::CudaModule* m) { return {Read(m->cubin()), Read(m->ptx())}; }
  static CudaKernel Read(const flat::CudaKernel* k) {
    return {k->module_index(), Read(k->name()), k->threads(), k->shared_bytes()};
  }
  static Artifact Read(const flat::Contents* c) {
    return {Target::Parse(Read(c->target())), Read(c->plan()), Read(c->host()),
            Read(c->cuda_modules()), Read(c->cuda_kernels())};
  }
};

// Reads the ABI alone, since the rest may follow another schema.
void CheckAbi(const uint8_t* data, size_t size) {
  constexpr size_t kHeaderBytes = sizeof(uint32_t) + flatbuffers::kFileIdentifierLength;
  if (size < kHeaderBytes || size >= FLATBUFFERS_MAX_BUFFER_SIZE ||
      !flat::EnvelopeBufferHasIdentifier(data)) {
    Invalid("the bytes are not a kiln artifact");
  }
  flatbuffers::Verifier verifier(data, size);
  if (verifier.VerifyOffset(0) == 0) Invalid("the artifact is damaged: it has no root");
  const auto* root = flatbuffers::GetRoot<flatbuffers::Table>(data);
  if (!root->VerifyTableStart(verifier) ||
      !root->VerifyField<uint32_t>(verifier, flat::Envelope::VT_ABI, alignof(uint32_t))) {
    Invalid("the artifact is damaged: it has no ABI");
  }
  if (const uint32_t abi = flat::GetEnvelope(data)->abi(); abi != kArtifactAbi) {
    Fail(ErrorCode::kIncompatible,
         "the artifact has ABI {}, but this runtime reads ABI {}: compile it with the same "
         "version of kiln",
         abi, kArtifactAbi);
  }
}

// FlatBuffers reads in place, so it needs bytes that are aligned.
const flat::Envelope& Open(const std::vector<uint8_t>& buffer) {
  CheckAbi(buffer.data(), buffer.size());
  flatbuffers::Verifier verifier(buffer.data(), buffer.size());
  if (!flat::VerifyEnvelopeBuffer(verifier)) Invalid("the artifact is damaged or truncated");
  return *flat::GetEnvelope(buffer.data());
}

}  // namespace

std::string SerializeArtifact(const Artifact& artifact, const std::optional<Cost>& cost) {
  FlatBufferBuilder builder;
  const auto contents = Writer(builder).Write(artifact);
  const auto estimate =
      cost ? flat::CreateCost(builder, cost->launches, cost->bytes, cost->flops, cost->microseconds)
           : 0;
  flat::FinishEnvelopeBuffer(builder,
                             flat::CreateEnvelope(builder, kArtifactAbi, contents, estimate));
  return {reinterpret_cast<const char*>(builder.GetBufferPointer()), builder.GetSize()};
}

Artifact ParseArtifact(std::string_view bytes) {
  const std::vector<uint8_t> buffer(bytes.begin(), bytes.end());
  const flat::Contents* contents = Open(buffer).contents();
  Artifact artifact = Reader::Read(contents);
  CheckArtifact(artifact);
  return artifact;
}

std::optional<Cost> ReadCost(std::string_view bytes) {
  const std::vector<uint8_t> buffer(bytes.begin(), bytes.end());
  const flat::Cost* cost = Open(buffer).cost();
  if (cost == nullptr) return std::nullopt;
  return Cost{cost->launches(), cost->bytes(), cost->flops(), cost->microseconds()};
}

}  // namespace kiln
