# Build it from the repository's root: docker build -f server/Dockerfile -t swin-deploy-server .
FROM python:3.12 AS build
COPY . /source
# Without the variable, a failed build of the kernels would give a slow server and no error.
RUN python -m venv /opt/swin-deploy && \
    SWIN_DEPLOY_REQUIRE_KERNELS=1 /opt/swin-deploy/bin/pip install --no-cache-dir "/source/server[serve,prompts]"

FROM python:3.12-slim
COPY --from=build /opt/swin-deploy /opt/swin-deploy
ENV PATH=/opt/swin-deploy/bin:$PATH
USER 65534:65534
EXPOSE 8000
ENTRYPOINT ["swin-deploy", "serve", "--host", "0.0.0.0"]
CMD ["/bundle"]
