#include "engine/request.hpp"
