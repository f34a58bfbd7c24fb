# Only the headers of libcurl and libcrypto are needed: the libraries are loaded on the first download.
find_package(CURL REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

rankwise_library(hub COLD
  SOURCES cache.cpp digest.cpp http.cpp hub.cpp progress.cpp remote.cpp settings.cpp snapshot.cpp
  USES loader
  PRIVATE indicators::indicators)
target_include_directories(rankwise_hub SYSTEM PRIVATE ${CURL_INCLUDE_DIRS} ${OPENSSL_INCLUDE_DIR})
