#!/usr/bin/env bash
# Makes page/niivue.js.gz from pinned npm packages, and type-checks the page against it. Users need none of this.
#   niivue.sh          check that the committed file is what those packages give
#   niivue.sh write    replace it, after a change of the versions below. Needs zopfli
set -euo pipefail
page=$(cd "$(dirname "$0")/page" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

echo '{"type": "module"}' >package.json
npm install --silent --ignore-scripts @niivue/niivue@0.69.0 @lukeed/uuid@2.0.1 @ungap/structured-clone@1.4.1 \
  array-equal@1.0.2 fflate@0.8.4 gl-matrix@3.4.4 nifti-reader-js@0.8.0 esbuild@0.28.2 typescript@7.1.2

# NiiVue's own bundle is more than twice the size, for Zarr codecs that the page never uses.
echo 'export { Niivue, NVImage } from "@niivue/niivue";' | tee niivue.d.ts >entry.js
echo 'module.exports = {};' >nothing.cjs
npx esbuild entry.js --bundle --minify --format=esm --alias:zarrita=./nothing.cjs --log-level=error --outfile=bundle.js
# The page draws all text itself, so one black pixel replaces the picture of NiiVue's font.
pixel=iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR42mNgYGAAAAAEAAHI6uv5AAAAAElFTkSuQmCC
sed -i -E "s|(data:image/png;base64,)iVBOR[A-Za-z0-9+/=]+|\\1$pixel|" bundle.js
if [ "${1:-}" = write ]; then zopfli -c bundle.js >"$page/niivue.js.gz"; fi
gzip -dc "$page/niivue.js.gz" | cmp - bundle.js

cp "$page"/*.js .
npx tsc --noEmit --strict --allowJs --checkJs --skipLibCheck --target es2024 --module nodenext app.js
sha256sum <bundle.js
