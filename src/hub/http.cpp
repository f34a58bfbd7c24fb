#include "hub/http.hpp"

#include <curl/curl.h>

#include <algorithm>
#include <cctype>
#include <exception>

#include "core/error.hpp"
#include "core/shared_library.hpp"

namespace rankwise {
namespace {

/// Loaded on first use: linking libcurl would cost each rank 5 ms and 8 MB, and most runs download nothing.
struct Curl {
  SharedLibrary library{"libcurl.so.4"};
  RANKWISE_IMPORT(library, curl_easy_init);
  RANKWISE_IMPORT(library, curl_easy_cleanup);
  RANKWISE_IMPORT(library, curl_easy_setopt);
  RANKWISE_IMPORT(library, curl_easy_perform);
  RANKWISE_IMPORT(library, curl_easy_getinfo);
  RANKWISE_IMPORT(library, curl_easy_strerror);
  RANKWISE_IMPORT(library, curl_slist_append);
  RANKWISE_IMPORT(library, curl_slist_free_all);
};

const Curl& get_curl() {
  static const Curl functions;
  return functions;
}

// The parentheses suppress curl.h's macros of the same names.
void set_option(CURL* handle, CURLoption option, auto value) { (get_curl().curl_easy_setopt)(handle, option, value); }

template <class Value>
Value get_info(CURL* handle, CURLINFO item) {
  Value value{};
  (get_curl().curl_easy_getinfo)(handle, item, &value);
  return value;
}

struct HttpTransfer {
  CURL* handle;
  const HttpRequest* request;
  HttpResponse response;
  std::exception_ptr exception;  ///< Thrown by `on_body`, and rethrown after libcurl returns.
};

std::size_t on_header(char* data, std::size_t /*unit*/, std::size_t size, HttpTransfer* transfer) {
  const std::string_view line(data, size);
  const std::size_t colon = line.find(':');
  const std::size_t first = line.find_first_not_of(" \t\r\n", colon + 1);
  if (colon == std::string_view::npos || first == std::string_view::npos) return size;
  std::string name(line.substr(0, colon));
  std::ranges::transform(name, name.begin(), [](unsigned char character) { return std::tolower(character); });
  transfer->response.headers[name] = line.substr(first, line.find_last_not_of(" \t\r\n") + 1 - first);
  return size;
}

std::size_t on_body(char* data, std::size_t /*unit*/, std::size_t size, HttpTransfer* transfer) {
  try {
    const long status = get_info<long>(transfer->handle, CURLINFO_RESPONSE_CODE);
    if (status / 100 == 2) transfer->request->on_body(status, {data, size});
    return size;
  } catch (...) {
    transfer->exception = std::current_exception();
    return 0;
  }
}

}  // namespace

HttpClient::HttpClient(std::chrono::seconds stall_timeout, const std::string& certificates)
    : handle_(get_curl().curl_easy_init(), get_curl().curl_easy_cleanup) {
  CURL* handle = handle_.get();
  require(handle != nullptr, "libcurl failed to initialize");
  set_option(handle, CURLOPT_USERAGENT, "rankwise");
  set_option(handle, CURLOPT_NOSIGNAL, 1L);
  set_option(handle, CURLOPT_BUFFERSIZE, 512L << 10);
  set_option(handle, CURLOPT_CONNECTTIMEOUT, 10L);
  set_option(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
  set_option(handle, CURLOPT_LOW_SPEED_TIME, static_cast<long>(stall_timeout.count()));
  set_option(handle, CURLOPT_HEADERFUNCTION, &on_header);
  set_option(handle, CURLOPT_WRITEFUNCTION, &on_body);
  if (!certificates.empty()) set_option(handle, CURLOPT_CAINFO, certificates.c_str());
}

HttpResponse HttpClient::send(const HttpRequest& request) {
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, get_curl().curl_slist_free_all);
  for (const std::string& line : request.headers) {
    headers.reset(get_curl().curl_slist_append(headers.release(), line.c_str()));
  }
  CURL* handle = handle_.get();
  HttpTransfer transfer{handle, &request};
  set_option(handle, CURLOPT_URL, request.url.c_str());
  set_option(handle, request.on_body ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
  set_option(handle, CURLOPT_HTTPHEADER, headers.get());
  set_option(handle, CURLOPT_HEADERDATA, &transfer);
  set_option(handle, CURLOPT_WRITEDATA, &transfer);
  const CURLcode result = get_curl().curl_easy_perform(handle);
  if (transfer.exception) std::rethrow_exception(transfer.exception);

  HttpResponse& response = transfer.response;
  response.status = get_info<long>(handle, CURLINFO_RESPONSE_CODE);
  response.retry_after = std::chrono::seconds(get_info<curl_off_t>(handle, CURLINFO_RETRY_AFTER));
  if (result != CURLE_OK) response.transport_error = get_curl().curl_easy_strerror(result);
  if (const char* redirect = get_info<char*>(handle, CURLINFO_REDIRECT_URL)) response.redirect = redirect;
  return response;
}

}  // namespace rankwise
