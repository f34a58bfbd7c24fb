#pragma once

#include <cstdint>
#include <expected>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/range.hpp"
#include "hub/http.hpp"
#include "hub/settings.hpp"

namespace rankwise {

enum class Absence : std::uint8_t {
  confirmed,    ///< The hub answered EntryNotFound, which holds for the commit permanently.
  unconfirmed,  ///< Another error, such as a bare 404 from a mirror or a proxy. It must not be cached.
};

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;  ///< A hash of the content, and the blob's name in the cache.
  Index size = 0;
};

/// One model's repository on the hub. Requests that fail transiently are retried.
class RemoteRepository {
 public:
  using Writer = std::function<void(Index offset, std::string_view bytes)>;

  RemoteRepository(const HubSettings& settings, std::string model);

  std::expected<RemoteFile, Absence> find_file(const std::string& revision, const std::string& name);
  /// Returns the repository paths of the files directly in `directory`, which is empty for the root. A mirror may lack
  /// this API, and a list of several pages is not read.
  std::expected<std::vector<std::string>, Absence> list_files(const std::string& commit, const std::string& directory);

  /// Writes the file sequentially from `offset`, or from its start if the server does not support ranges.
  void download(const RemoteFile& file, Index offset, const Writer& write);

 private:
  std::string get_file_url(const std::string& revision, const std::string& name) const;
  HttpResponse follow_redirects(HttpRequest request);
  [[noreturn]] void throw_request_error(const HttpResponse& response, const std::string& revision,
                                        const std::string& name) const;

  std::string endpoint_;
  std::string model_;
  bool sends_token_;
  std::string token_;
  HttpClient client_;
};

}  // namespace rankwise
