// What a caller asks of the engine, and what it gets back.
#pragma once
