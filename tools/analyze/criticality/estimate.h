#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace cinch::tools::criticality {

// NaN stands for what is not known.
struct Estimate {
  double mean = NAN;
  double error = NAN;  // One standard error.
};

// Of independent samples.
class Mean {
 public:
  void add(double sample);
  Estimate estimate() const;

 private:
  double count_ = 0, mean_ = 0, squares_ = 0;
};

// F: the covariance over initializations of the squares of two coordinates of a token, over the square of their mean.
class Fluctuation {
 public:
  // One initialization's stream, [T, width].
  void add(std::span<const float> stream, int64_t width);
  // The error is a jackknife's, over groups of initializations.
  Estimate estimate() const;

 private:
  // For one token, over some initializations.
  struct Sums {
    double count = 0;
    double pairs = 0;                         // Of the mean over i != j of h_i^2 h_j^2.
    double squares = 0, squared_squares = 0;  // Of the mean of h_i^2, and of its square.

    void add(const Sums& more, double sign);
    double fluctuation() const;
  };

  std::vector<std::vector<Sums>> groups_;
  int64_t draws_ = 0;
};

// Over all pairs of different rows of [T, width].
double mean_cosine(std::span<const float> stream, int64_t width);

}  // namespace cinch::tools::criticality
