#include "dispatch.h"

#include <bit>
#include <string>

#include "kiln/base/error.h"
#include "launcher.h"

namespace kiln::python {
namespace {

constexpr int kDeepestNesting = 64;

// As kiln._arguments.Kind numbers them.
enum class Kind : uint8_t { kArray, kScalar, kStatic };

nb::handle Item(nb::handle tuple, Py_ssize_t position) {
  return PyTuple_GetItem(tuple.ptr(), position);
}

nb::handle Interned(const char* name) { return PyUnicode_InternFromString(name); }

nb::tuple TupleOf(std::span<const nb::handle> objects) {
  nb::object tuple = Checked(PyTuple_New(std::ssize(objects)));
  Py_ssize_t position = 0;
  for (const nb::handle object : objects) {
    PyTuple_SetItem(tuple.ptr(), position++, object.inc_ref().ptr());
  }
  return nb::steal<nb::tuple>(tuple.release());
}

// A call's arrays and scalars, in the order of kiln._arguments.map_leaves, and a key for all else
// that a trace could see of it.
class Signature {
 public:
  explicit Signature(Loans& loans) : loans_(loans) {
    key_.reserve(256);
    arrays_.reserve(8);
    peeked_.reserve(8);
  }

  void Add(nb::handle value, int depth = 0) {
    if (depth > kDeepestNesting) Invalid("the arguments nest too deeply, or form a loop");
    PyObject* object = value.ptr();
    if (PyFloat_CheckExact(object)) {
      key_ += 'f';
      scalars_.push_back(Keep(value));
    } else if (const std::optional<DLTensor> view = LibraryOf(value).Peek(value)) {
      const bool is_torch = AsTorch(value) != nullptr;
      key_ += is_torch ? 't' : 'n';
      if (is_torch) peeked_.push_back({value, *view});
      Put(view->dtype, view->device, view->ndim);
      for (const int64_t extent : ShapeOf(*view)) Put(extent);
      arrays_.push_back(Keep(value));
    } else if (PyTuple_Check(object) || PyList_Check(object)) {
      key_ += PyList_Check(object) ? '[' : '(';
      if (PyTuple_Check(object) && !PyTuple_CheckExact(object)) AddToKey(value.type());
      AddEach(nb::tuple(value), depth + 1);
    } else if (PyDict_Check(object)) {
      AddItems(value, depth + 1);
    } else if (!AddPlainValue(value)) {
      AddOther(value);
    }
  }

  void AddEach(const nb::tuple& values, int depth = 0) {
    for (const nb::handle value : ItemsOf(values)) Add(value, depth);
    key_ += ')';
  }

  void AddItems(nb::handle dict, int depth = 0) {
    key_ += '{';
    // An OrderedDict's order is not that of the dict beneath it.
    const nb::object items = Checked(PyMapping_Items(dict.ptr()));
    for (const nb::handle item : items) {
      if (!AddPlainValue(Item(item, 0))) {
        AddToKey(nb::make_tuple(Item(item, 0).type(), Item(item, 0)));
      }
      Add(Item(item, 1), depth);
    }
    key_ += '}';
  }

  // None if the call must be traced every time.
  nb::object Key() const {
    if (!is_reusable_) return nb::none();
    nb::object bytes = nb::bytes(key_.data(), key_.size());
    if (!objects_) return bytes;
    return nb::make_tuple(bytes, nb::tuple(*objects_));
  }

  nb::tuple Arrays() const { return TupleOf(arrays_); }
  nb::tuple Scalars() const { return TupleOf(scalars_); }
  std::span<const Peeked> peeked() const { return peeked_; }

 private:
  // Python code may run, and empty a list, before the launch.
  nb::handle Keep(nb::handle value) { return loans_.Keep(nb::borrow(value)); }

  void Put(const auto&... fields) {
    (key_.append(reinterpret_cast<const char*>(&fields), sizeof(fields)), ...);
  }

  void AddToKey(nb::handle hashable) {
    key_ += 'o';
    if (!objects_) objects_.emplace();
    objects_->append(hashable);
  }

  bool AddPlainValue(nb::handle value) {
    PyObject* object = value.ptr();
    if (value.is_none() || PyBool_Check(object)) {
      key_ += 'c';
      Put(reinterpret_cast<uintptr_t>(object));
    } else if (int64_t whole = 0; PyLong_CheckExact(object) && nb::try_cast(value, whole)) {
      key_ += 'i';
      Put(whole);
    } else if (PyUnicode_CheckExact(object)) {
      AddToKey(value);
    } else {
      return false;
    }
    return true;
  }

  void AddOther(nb::handle value) {
    static nb::handle classify;  // The GIL guards it.
    if (!classify)
      classify = nb::getattr(nb::module_::import_("kiln._arguments"), "classify").release();
    const nb::object verdict = classify(value);
    const auto kind = static_cast<Kind>(nb::cast<int>(nb::int_(Item(verdict, 0))));
    if (kind == Kind::kArray) arrays_.push_back(Keep(value));
    if (kind == Kind::kScalar) scalars_.push_back(Keep(value));
    is_reusable_ &= !Item(verdict, 1).is_none();
    AddToKey(Item(verdict, 1));
  }

  Loans& loans_;
  std::pmr::string key_{loans_.memory()};
  std::optional<nb::list> objects_;  // The parts of the key that are not bytes.
  bool is_reusable_ = true;
  std::pmr::vector<nb::handle> arrays_{loans_.memory()};
  std::pmr::vector<nb::handle> scalars_{loans_.memory()};
  std::pmr::vector<Peeked> peeked_{loans_.memory()};
};

// A number or a tuple may be made anew at each read. Equality alone would take 1 for 1.0.
bool IsSame(nb::handle a, nb::handle b) {
  if (a.is(b)) return true;
  if (!a.type().is(b.type())) return false;
  if (PyFloat_Check(a.ptr())) {
    return std::bit_cast<uint64_t>(PyFloat_AsDouble(a.ptr())) ==
           std::bit_cast<uint64_t>(PyFloat_AsDouble(b.ptr()));
  }
  if (PyLong_CheckExact(a.ptr()) || PyUnicode_CheckExact(a.ptr())) return a.equal(b);
  if (!PyTuple_Check(a.ptr()) || nb::len(a) != nb::len(b)) return false;
  for (Py_ssize_t i = PyTuple_Size(a.ptr()); i-- > 0;) {
    if (!IsSame(Item(a, i), Item(b, i))) return false;
  }
  return true;
}

}  // namespace

bool GuardsHold(const nb::tuple& guards) {
  for (const nb::handle guard : ItemsOf(guards)) {
    const nb::object value =
        nb::steal(PyObject_Call(Item(guard, 0).ptr(), Item(guard, 1).ptr(), nullptr));
    if (!value) {
      if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
      PyErr_Clear();  // What was there is gone.
      return false;
    }
    if (!IsSame(value, Item(guard, 2))) return false;
  }
  return true;
}

nb::object Dispatch(nb::handle self, const nb::tuple& arguments, nb::handle keywords) {
  static const nb::handle kEntries = Interned("_entries");
  Loans loans;
  Signature signature(loans);
  signature.AddEach(arguments);
  if (keywords) signature.AddItems(keywords);
  const nb::object key = signature.Key();

  // A kiln._jit.Entry.
  const nb::object entry =
      nb::borrow(PyDict_GetItemWithError(nb::getattr(self, kEntries).ptr(), key.ptr()));
  if (!entry && PyErr_Occurred() != nullptr) throw nb::python_error();
  if (!entry || !GuardsHold(nb::borrow<nb::tuple>(Item(entry, 0)))) {
    const nb::dict named = keywords ? nb::borrow<nb::dict>(keywords) : nb::dict();
    return self.attr("_trace_and_call")(key, arguments, named);
  }
  const nb::handle launch = Item(entry, 1);
  const nb::handle pack = Item(entry, 2);
  const nb::tuple arrays = signature.Arrays();
  const nb::tuple scalars = signature.Scalars();
  const nb::tuple results =
      nb::isinstance<Launcher>(launch)
          ? nb::inst_ptr<Launcher>(launch)->Launch(
                launch, arrays, {.scalars = scalars, .peeked = signature.peeked()})
          : nb::tuple(launch(arrays, scalars));
  return pack.is_none() ? nb::borrow(Item(results, 0)) : pack(results);
}

}  // namespace kiln::python
