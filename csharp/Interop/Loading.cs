using System;
using System.Threading;

namespace Inlay.Interop
{
    /// <summary>
    /// What each family needs on its way from a path to an engine. What the engine needs outlasts it.
    /// </summary>
    internal sealed unsafe class Loading : IDisposable
    {
        private const int DefaultThreads = 16;
        private readonly HostMemory memory = new();
        private readonly LoadOptions options;
        private InlayHandle? runtime, model;

        private Loading(LoadOptions options, Watch watch) => (this.options, Watch) = (options, watch);

        public byte* Path { get; private set; }

        public Placement Place { get; private set; } = null!;

        public Watch Watch { get; }

        public IntPtr Runtime => runtime!.DangerousGetHandle();

        public int Precision => (int)options.Precision;

        public int MaxThreads => options.MaxThreads ?? DefaultThreads;

        public int Portable => options.Portable ? 1 : 0;

        public static T Run<T>(
            string path,
            Device device,
            LoadOptions? options,
            IProgress<double>? progress,
            Func<Loading, T> load,
            CancellationToken token)
        {
            using var watch = new Watch(progress, token);
            using var loading = new Loading(options ?? new LoadOptions(), watch);
            try
            {
                loading.Path = loading.memory.CString(
                    path ?? throw new ArgumentNullException(nameof(path)), nameof(path));
                loading.runtime = Interop.Runtime.Create(loading.options);
                loading.Place = new Placement(device);
                return load(loading);
            }
            catch (InlayException error)
            {
                watch.ThrowIfCancelled(error);
                throw;
            }
        }

        /// <summary>Takes the result of a family's open call.</summary>
        public IntPtr OwnModel(IntPtr opened, Func<IntPtr, int> destroy)
        {
            model = InlayHandle.Own(opened, destroy, runtime!, Place.Handle);
            return opened;
        }

        public void LoadWeights(Func<IntPtr, nuint> sizeOf, Func<IntPtr, IntPtr, nuint, IntPtr, int> load)
        {
            IntPtr opened = model!.DangerousGetHandle();
            nuint size = Calls.Check(sizeOf(opened));
            Calls.Check(load(opened, Place.Allocate(size), size, Place.Stream));
        }

        /// <summary>Takes the result of a family's create call.</summary>
        public InlayHandle OwnEngine(IntPtr created, Func<IntPtr, int> destroy) =>
            InlayHandle.Own(created, destroy, model!);

        public void Dispose()
        {
            model?.Dispose();
            Place?.Dispose();
            runtime?.Dispose();
            memory.Dispose();
        }
    }
}
