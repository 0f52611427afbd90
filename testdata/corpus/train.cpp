// The training workload for clang: a small interpreter on the standard library. time.cpp is the one to measure.
#include <algorithm>
#include <cctype>
#include <cstdio>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace calc {

enum class Kind { Number, Name, Operator, End };
struct Token {
  Kind kind;
  std::string text;
};

std::vector<Token> split(const std::string &source) {
  std::vector<Token> tokens;
  for (size_t at = 0; at < source.size();) {
    unsigned char first = source[at];
    size_t start = at++;
    if (std::isspace(first))
      continue;
    while (std::isalnum(first) && at < source.size() && std::isalnum(source[at]))
      at++;
    Kind kind = std::isdigit(first) ? Kind::Number : std::isalpha(first) ? Kind::Name : Kind::Operator;
    tokens.push_back({kind, source.substr(start, at - start)});
  }
  tokens.push_back({Kind::End, ""});
  return tokens;
}

using Value = std::variant<double, std::function<double(double)>>;
using Scope = std::map<std::string, Value>;

struct Node {
  virtual ~Node() = default;
  virtual double evaluate(const Scope &) const = 0;
};

template <class Body> std::unique_ptr<Node> node(Body body) {
  struct Closure final : Node {
    Body body;
    explicit Closure(Body &&body) : body(std::move(body)) {}
    double evaluate(const Scope &scope) const override { return body(scope); }
  };
  return std::make_unique<Closure>(std::move(body));
}

class Parser {
  std::vector<Token> tokens;
  size_t next = 0;

  static constexpr int strength(char op) { return op == '+' || op == '-' ? 1 : op == '*' || op == '/' ? 2 : 0; }

  std::unique_ptr<Node> atom() {
    auto [kind, text] = tokens.at(next++);
    if (kind == Kind::Number)
      return node([value = std::stod(text)](const Scope &) { return value; });
    if (kind != Kind::Name)
      throw std::runtime_error("unexpected '" + text + "'");
    return node([name = text](const Scope &scope) {
      const Value &value = scope.at(name);
      return value.index() ? std::get<1>(value)(1) : std::get<0>(value);
    });
  }

public:
  explicit Parser(const std::string &source) : tokens(split(source)) {}

  std::unique_ptr<Node> expression(int weakest = 1) {
    auto left = atom();
    for (char op; strength(op = tokens[next].text[0]) >= weakest;) {
      next++;
      left = node([op, a = std::move(left), b = expression(strength(op) + 1)](const Scope &scope) {
        double x = a->evaluate(scope), y = b->evaluate(scope);
        switch (op) {
        case '+': return x + y;
        case '-': return x - y;
        case '*': return x * y;
        default: return x / y;
        }
      });
    }
    return left;
  }
};

} // namespace calc

void smooth(float *__restrict out, const float *in, int width, int height) {
  for (int y = 1; y + 1 < height; y++)
    for (int x = 1; x + 1 < width; x++)
      out[y * width + x] = (in[(y - 1) * width + x] + in[y * width + x - 1] + in[y * width + x + 1]) / 3;
}

int main(int argc, char **argv) {
  calc::Scope scope{{"pi", 3.14159}, {"half", [](double x) { return x / 2; }}};
  std::vector<double> results;
  for (int i = 1; i < argc; i++) {
    try {
      results.push_back(calc::Parser(argv[i]).expression()->evaluate(scope));
    } catch (const std::exception &problem) {
      std::fprintf(stderr, "%s\n", problem.what());
    }
  }
  std::sort(results.begin(), results.end(), std::greater<>());
  std::printf("%g\n", std::accumulate(results.begin(), results.end(), 0.0));
}
