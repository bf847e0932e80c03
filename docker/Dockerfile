# From the repository's root: docker build --file docker/Dockerfile --tag kiln:VERSION .

# Any image with bash and pixi or a conda client.
ARG BUILDER=condaforge/miniforge3
# Any image with glibc 2.28 or later.
ARG BASE=debian:12-slim

FROM ${BUILDER} AS build
WORKDIR /kiln
# The dependencies are a layer of their own, which a change to the sources leaves alone.
COPY dev pixi.toml ./
RUN ./dev true
COPY . .
RUN ./dev cmake --preset default -DKILN_BUILD_PYTHON=OFF -DKILN_BUILD_TESTS=OFF \
 && ./dev cmake --build build --target kiln \
 && ./dev python scripts/bundle.py /image/opt/kiln build/bin/kiln \
 && ./dev python scripts/notices.py /image/opt/kiln/share/doc/kiln --libraries-of build/bin/kiln \
      --bundled .pixi/envs/default/lib/libnvrtc.so.12 .pixi/envs/default/ssl/cacert.pem \
 && cd .pixi/envs/default \
 && cp --dereference lib/libnvrtc.so.12 lib/libnvrtc-builtins.so.12.9 /image/opt/kiln/lib \
 && install -D --mode=644 ssl/cacert.pem /image/etc/ssl/cert.pem

FROM ${BASE}
COPY --from=build /image /
RUN install --directory --owner=65532 --group=65532 --mode=700 /var/lib/kiln
ENV PATH=/opt/kiln/bin:$PATH KILN_CACHE_DIR=/var/lib/kiln/cache
USER 65532:65532
VOLUME /var/lib/kiln
EXPOSE 50051 9090
# The check uses a Unix socket, and so needs no certificate.
HEALTHCHECK --interval=10s --timeout=6s --start-period=30s \
  CMD ["kiln", "health", "--server", "unix:/var/lib/kiln/kiln.sock"]
# Every other option comes from its KILN_ variable.
ENTRYPOINT ["kiln"]
CMD ["serve", "--listen", "[::]:50051", "--listen", "unix:/var/lib/kiln/kiln.sock", \
     "--metrics", "0.0.0.0:9090"]
