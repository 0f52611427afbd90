// A small interpreter in which every error, `break` and `return` is an exception, built on the standard
// library so that its containers unwind too. It runs random programs and prints a digest of what happened.
#include <algorithm>
#include <cstdio>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace {

unsigned long digest, seed = 1;
long alive, copies;

void note(unsigned long value) { digest = digest * 1000003 + value; }
unsigned pick(unsigned limit) { return ((seed = seed * 6364136223846793005 + 1442695040888963407) >> 33) % limit; }

// Counts its instances, so a cleanup that is missed or runs twice shows. Some copies fail.
struct Tracked {
  long id;
  explicit Tracked(long id) : id(id) { alive++; }
  Tracked(const Tracked &other) : id(other.id) {
    if (++copies % 23 == 0)
      throw std::bad_alloc();
    alive++;
  }
  Tracked &operator=(const Tracked &) = default;
  ~Tracked() { alive--, note(id); }
};

// Not a plain vector: libstdc++ 12 assumes that copying a variant of one cannot fail.
struct List : std::vector<Tracked> { using vector::vector; };
using Value = std::variant<long, std::string, List>;
using Scope = std::map<std::string, Value>;
using Code = std::function<Value(Scope &)>;

struct Break {};
struct Return { Value value; };
struct Located { int depth; virtual ~Located() = default; };
struct ScriptError : std::runtime_error, virtual Located {
  ScriptError(const std::string &message, int at) : runtime_error("script: " + message) { depth = at; }
};

std::string name() { return std::string(1 + pick(2) * 20, 'a' + pick(3)); }

long weigh(const Value &value) {
  struct Weigher {
    long operator()(long number) { return number % 1000; }
    long operator()(const std::string &text) { return std::stol(text); }
    long operator()(const List &list) { return list.at(2).id; }
  };
  return std::visit(Weigher(), value);
}

Code leaf(int depth) {
  switch (pick(8)) {
  case 0: return [key = name()](Scope &scope) { return scope.at(key); };
  case 1: return [text = pick(3) ? std::to_string(pick(99)) : name()](Scope &) { return text; };
  case 2: return [count = pick(6)](Scope &) { return List(count, Tracked(count)); };
  case 3: return [depth](Scope &) -> Value { if (pick(2)) throw Break(); throw ScriptError(name(), depth); };
  default: return [number = long(pick(7))](Scope &) { return number; };
  }
}

Code generate(int depth) {
  if (depth == 0)
    return leaf(depth);
  auto a = std::make_shared<Code>(generate(depth - 1)), b = std::make_shared<Code>(generate(pick(depth)));
  switch (pick(10)) {
  case 0: return [=](Scope &scope) {
    Tracked frame(depth);
    long left = weigh((*a)(scope)), right = std::get<long>((*b)(scope));
    return right ? left / right : throw std::domain_error("division by zero");
  };
  case 1: return [=, key = name()](Scope &scope) {
    Value value = (*a)(scope);
    scope.insert_or_assign(key, std::move(value));
    return (*b)(scope);
  };
  case 2: return [=](Scope &scope) {
    long total = 0;
    try {
      for (int i = 0; i < 3; i++)
        total += weigh((*a)(scope));
    } catch (Break) {
      return (*b)(scope);
    }
    return Value(total);
  };
  case 3: return [=](Scope &scope) -> Value { throw Return{(*a)(scope)}; };
  case 4: return [=](Scope &scope) {
    Scope inner = scope;
    try {
      return (*a)(inner);
    } catch (Return &result) {
      return std::move(result.value);
    } catch (const Break &) {
      std::throw_with_nested(ScriptError("break outside a loop", depth));
    }
  };
  case 5: return [=](Scope &scope) {
    std::exception_ptr pending;
    try {
      (*a)(scope);
    } catch (...) {
      pending = std::current_exception();
    }
    Value value = (*b)(scope);
    if (pending && pick(2))
      std::rethrow_exception(pending);
    return value;
  };
  case 6: return [=](Scope &scope) {
    List list;
    for (int i = 0; i < 4; i++)
      list.emplace_back(pick(50));
    std::stable_sort(list.begin(), list.end(), [&](auto &x, auto &y) { return weigh((*b)(scope)), x.id < y.id; });
    return list;
  };
  default: return [=](Scope &scope) {
    try {
      return (*a)(scope);
    } catch (const std::logic_error &error) {
      note(std::string(error.what()).size());
    } catch (const Located &where) {
      if (where.depth > 2)
        throw;
    }
    return (*b)(scope);
  };
  }
}

std::string describe(const std::exception &error) try {
  std::rethrow_if_nested(error);
  return std::string(error.what()).substr(0, 9);
} catch (...) {
  return "nested";
}

} // namespace

int main() {
  std::map<std::string, int> endings;
  for (int round = 0; round < 1500; round++) {
    try {
      Scope scope{{"a", 1L}};
      note(weigh(generate(1 + round % 6)(scope)));
      endings["value"]++;
    } catch (const std::exception &error) {
      endings[describe(error)]++;
    } catch (...) {
      endings["jump"]++;
    }
  }
  for (auto &[ending, count] : endings)
    std::printf("%s: %d\n", ending.c_str(), count);
  std::printf("digest %lx, alive %ld\n", digest, alive);
  return alive != 0;
}
