#include "model/rope.hpp"
